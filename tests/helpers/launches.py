"""Building MPI programs and launching them, with and without Fallow."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

import fallow
from fallow.probes.processes import Proc

MPIS = ("openmpi", "mpich")
PROGRAMS = Path(__file__).with_name("programs")
INSTALL = "apt-get install libopenmpi-dev openmpi-bin libmpich-dev mpich gfortran g++ binutils"
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    # Looking for network cards that are not there takes a third of a second.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
# On a busy machine wakings are late, and the default budget would soon end all sleeping.
EAGER = {"budget_pct": 100}
_SOURCES = {
    "c": ("mpicc", "script.c"),
    "c++": ("mpicxx", "-xc++", "script.c"),
    "mpif.h": ("mpif90", "-fallow-argument-mismatch", "-w", "-ffree-line-length-none", "script.F90"),
    "use mpi": ("mpif90", "-DMODULE", "-ffree-line-length-none", "script.F90"),
    "mpi_f08": ("mpif90", "-DF08", "-ffree-line-length-none", "script.F90"),
    "mix": ("mpicc", "-w", "mix.c"),
    "deadlock": ("mpicc", "deadlock.c"),
    "overlap": ("mpicc", "-fopenmp", "overlap.c"),
    "loops -O0": ("mpicc", "-O0", "loops.c"),
    "loops -O2": ("mpicc", "-O2", "loops.c"),
    "loops -fno-plt": ("mpicc", "-O3", "-fno-plt", "-fstack-protector-all", "loops.c"),
    "Fortran loops -O0": ("mpif90", "-O0", "loops.F90"),
    "Fortran loops -O2": ("mpif90", "-O2", "loops.F90"),
    "cases": ("mpicc", "-pthread", "cases.c"),
}


class Own(NamedTuple):
    """What the case `late` measured itself. The first two times are sums over its ranks, and the others by rank.

    On a busy machine, the ranks' time in the call is longer than their time there before the last one came.
    """

    steps: int
    before_last_s: float
    in_call_s: float
    outside_s: list[float]
    without_core_s: list[float]


def own_figures(printed):
    return Own(*json.loads(printed))


def prepare(folder):
    """One folder holds the programs and the libraries of all tests."""
    if not all(shutil.which(f"{tool}.{mpi}") for tool in ("mpicc", "mpirun", "mpif90") for mpi in MPIS):
        pytest.skip(f"needs both MPIs: {INSTALL}")
    if "FALLOW_MPI_CACHE" not in os.environ:
        os.environ.update(SETTINGS, FALLOW_MPI_CACHE=str(folder))


@cache
def program(mpi, name):
    compiler, *words = _SOURCES[name]
    path = Path(os.environ["FALLOW_MPI_CACHE"], f"{name.replace(' ', '-')}.{mpi}")
    subprocess.run([f"{compiler}.{mpi}", "-g", "-O1", *words, "-o", path], cwd=PROGRAMS, check=True)
    return str(path)


def launch(mpi, name, *arguments, ranks=2, options=(), limit_s=60):
    words = [f"mpirun.{mpi}", *options, "-n", ranks, program(mpi, name), *arguments]
    return ["timeout", "-k5", str(limit_s), *map(str, words)]


def plain(words):
    return subprocess.run(words, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout


def under(mode, words, capfd, **options):
    """What the launch prints, and its profile. `mode` is "profile" or a strategy."""
    capfd.readouterr()
    chosen = fallow.ReclaimOptions(**{"strategy": mode, **EAGER, **options}) if mode != "profile" else None
    profile = fallow.reclaim_mpi(words, chosen) if chosen else fallow.profile_mpi(words)
    said = capfd.readouterr()
    assert (profile.exit_status, profile.complete) == (0, True), said
    return said.out, profile


def counts(profile):
    return dict(profile.by_call["call", "calls"].rows())


def command(*words, **options):
    """Fallow as a process of its own, as it must be to pass on signals and statuses."""
    words = [sys.executable, "-m", "fallow", "mpi", *map(str, words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, text=True, start_new_session=True, **pipes, **options)


def finished(*words, status=0, **options):
    process = command(*words, **options)
    out, err = process.communicate(timeout=150)
    assert process.returncode == status, err
    return out, " ".join(err.split())


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def descendants(folder):
    """The living processes that have FALLOW_TEST_OF set to the folder."""
    return Proc().marked(b"FALLOW_TEST_OF", os.fsencode(folder).__eq__)


@contextmanager
def two_nodes(folder):
    """Network namespaces n1 and n2 with their own names and memory. The clock of n2 is an hour ahead.

    Yields a function that turns an MPI's launch into one from n1 that puts `each` ranks on both.
    """
    if os.geteuid():
        pytest.skip("network namespaces need root: sudo make test")
    own = ["unshare", "--net", "--uts", "--ipc", "--mount", "--time", "--fork", "--kill-child"]
    hold = "hostname $0; echo $$; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [
        subprocess.Popen([*own, f"--monotonic={ahead_s}", "sh", "-c", hold, name], **pipes)
        for name, ahead_s in (("n1", 0), ("n2", 3600))
    ]
    try:
        pids = [holder.stdout.readline().decode().strip() for holder in holders]
        enter = [["nsenter", "-t", pid, "-n", "-u", "-i", "-m", "-T", f"--wd={folder}"] for pid in pids]
        (folder / "hosts").write_text("127.0.0.1 localhost\n10.9.0.1 n1\n10.9.0.2 n2\n")
        plain([*enter[0], "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", pids[1]])
        mounts = "mount --bind hosts /etc/hosts; mount -t tmpfs none /dev/shm; mount -t sysfs -o ro none /sys"
        for nth, inside in enumerate(enter, 1):
            script = f"ip address add 10.9.0.{nth}/24 dev wire; ip link set wire up; ip link set lo up"
            plain([*inside, "sh", "-ec", f"{script}; {mounts}"])
        until(lambda: all("state UP" in plain([*inside, "ip", "link", "show", "wire"]) for inside in enter))
        # Like ssh, it passes on no variables.
        agent = folder / "agent"
        there = f'exec {" ".join(enter[1])} env -i PATH="$PATH" sh -c "$*"'
        agent.write_text(f'#!/bin/sh\nwhile [ "$1" != n2 ]; do shift; done; shift\n{there}\n')
        agent.chmod(0o755)

        def across(mpi, name, *arguments, each=1, options=()):
            how = {
                "openmpi": ("--mca", "plm_rsh_agent", agent, "--bind-to", "none", "--host"),
                "mpich": ("-launcher", "rsh", "-launcher-exec", agent, "-genv", "UCX_TLS", "tcp,self", "-hosts"),
            }
            options = (*options, *how[mpi], f"n1:{each},n2:{each}")
            return [*enter[0], *launch(mpi, name, *arguments, ranks=2 * each, options=options)]

        yield across
    finally:
        for holder in holders:
            holder.communicate()
