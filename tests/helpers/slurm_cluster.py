"""A private, real Slurm for tests."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fallow.slurm.hostlist import expand_hosts
from helpers.support import ROOT

TOOL = str(ROOT / "tests/tools/slurm-cluster")
INSTALL = "apt-get install slurmctld slurmd slurmdbd slurm-client munge mariadb-server faketime iproute2"

RELEASES = ("22.05", "24.11", "26.05")


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *command, timeout=60):
        done = subprocess.run([TOOL, "run", self.folder, *command], capture_output=True, timeout=timeout)
        assert done.returncode == 0, (done.returncode, done.stderr or done.stdout)
        return done.stdout

    def submit(self, name, *options, script="true"):
        return self("sbatch", "--parsable", "-o", "/dev/null", "-J", name, *options, "--wrap", script).decode().strip()

    def wait_for(self, job_id, states):
        """Until the accounting database has these states for the job's runs."""
        deadline = time.monotonic() + 90
        while (found := self("sacct", "-DXnP", "-oState", "-j", job_id).decode().split()) != states:
            assert time.monotonic() < deadline, (job_id, found)
            time.sleep(0.3)

    def restart(self, edit=str):
        """With slurm.conf as `edit` leaves it."""
        conf = self.folder / "etc/slurm.conf"
        conf.write_text(edit(conf.read_text()))
        with tempfile.TemporaryFile() as log:
            done = subprocess.run([TOOL, "restart", self.folder], stdout=log, stderr=log, timeout=240)
        assert done.returncode == 0, "\n".join(path.read_text()[-1500:] for path in self.folder.glob("log/slurm*.out"))

    def apply(self, advice):
        """Follows the notes in a folder from `fallow recommend`, and switches its module on."""
        etc = self.folder / "etc"
        lines = _install(advice, etc)
        module = (etc / "fallow.lua").read_text()
        (etc / "fallow.lua").write_text(module.replace('mode = "log"', 'mode = "apply"').replace('= "log"', '= "all"'))
        for file, more in (("job_submit.lua", "job_submit-lines.txt"), ("gres.conf", "shards-gres.conf")):
            if (etc / more).exists():
                (etc / file).write_text((etc / file).read_text() + (etc / more).read_text())
        subprocess.run(["sed", "-i", "-f", etc / "slurm.sed", etc / "slurm.conf"], check=True)
        self("sh", etc / "sacctmgr.sh")
        self.restart(lambda conf: conf + lines)

    def follow(self, folder, *, undo=False):
        """Makes the edits in a scenario's folder, or those of its undo file, as an operator would."""
        file = folder / ("undo.txt" if undo else "slurm-changes.conf")
        lines = file.read_text().splitlines() if file.exists() else []
        script = folder / "sacctmgr.sh"
        commands = "\n".join(line.removeprefix("# Run: ") for line in lines if line.startswith("# Run: "))
        self("sh", "-ec", commands if undo or not script.exists() else script.read_text())
        self.restart(lambda conf: functools.reduce(_edited, lines, conf))

    def fallow(self):
        """A command that runs Fallow in a job. Slurm's user may be shut out of the folders that hold this Python, so
        they are mounted under the cluster's folder, which only the cluster sees."""
        places = {"python": sys.base_prefix, "packages": sysconfig.get_path("purelib"), "source": ROOT / "src"}
        for name, place in places.items():
            (self.folder / name).mkdir(exist_ok=True)
            inside = ["nsenter", "-m", "-t", (self.folder / "run/ns.pid").read_text().strip()]
            target = f"{(self.folder / 'run/root').read_text().strip().rstrip('/')}{self.folder / name}"
            subprocess.run([*inside, "mount", "--bind", "-o", "ro", place, target], check=True)
        # A newer Slurm's root lacks some libraries that Python's own modules need.
        (self.folder / "lib").mkdir(exist_ok=True)
        for name in ("ffi", "bz2", "lzma"):
            for library in Path("/usr/lib", sysconfig.get_config_var("MULTIARCH")).glob(f"lib{name}.so.*"):
                shutil.copy(library, self.folder / "lib")
        return (
            f"env LD_LIBRARY_PATH={self.folder}/python/lib:{self.folder}/lib:$LD_LIBRARY_PATH "
            f"PYTHONPATH={self.folder}/source:{self.folder}/packages "
            f"{self.folder}/python/bin/python{sysconfig.get_python_version()} -m fallow"
        )

    def clients(self):
        """A folder of commands that reach this cluster, to put on the PATH."""
        folder = self.folder / "clients"
        folder.mkdir(exist_ok=True)
        for name in ("sacct", "sacctmgr", "scancel", "scontrol", "squeue", "sshare"):
            settings = 'SLURM_TIME_FORMAT="$SLURM_TIME_FORMAT" SLURM_BITSTR_LEN="$SLURM_BITSTR_LEN"'
            (folder / name).write_text(
                f'#!/bin/sh\nexec {shlex.join([TOOL, "run", str(self.folder)])} env {settings} {name} "$@"\n'
            )
            (folder / name).chmod(0o755)
        return folder


@contextmanager
def running_slurm(extra="", *, speed="", a100_nodes=0, advice=None, hook="", release=None):
    """`extra` is more lines for slurm.conf, and `speed` makes the cluster's clock run that many times as fast.

    `advice` is a folder from `fallow recommend`, whose files and lines are installed as its note says.
    `hook` is a prolog and epilog. `release` is one of RELEASES, in place of the one that is installed.
    """
    if not all(map(shutil.which, ("slurmctld", "slurmd", "slurmdbd", "sacct", "munged", "mariadbd", "ip", "faketime"))):
        pytest.skip(f"needs Slurm: {INSTALL}")
    if os.geteuid() != 0:
        pytest.skip("starting the test Slurm needs root: sudo make test")
    root = _root_of(release) if release else os.environ.get("FALLOW_TEST_SLURM_ROOT", "")
    environment = os.environ | {"ROOT": root, "SPEED": str(speed), "A100_NODES": str(a100_nodes), "HOOK": str(hook)}
    # On a fast clock, a pause of the machine can outlast the daemons' patience with each other as they start.
    for tries_left in (2, 1, 0):
        # Short, because it holds sockets, and open to the user that Slurm runs as.
        folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        folder.chmod(0o755)
        environment["EXTRA"] = extra + (_install(advice, folder / "etc") if advice else "")
        try:
            with tempfile.TemporaryFile() as log:
                started = subprocess.run([TOOL, "up", folder], env=environment, stdout=log, stderr=log, timeout=240)
                log.seek(0)
                assert started.returncode == 0 or tries_left, log.read()
            if started.returncode == 0:
                yield Slurm(folder)
                return
        finally:
            subprocess.run([TOOL, "down", folder], capture_output=True, timeout=180)
            shutil.rmtree(folder, ignore_errors=True)


def _root_of(release):
    if release in subprocess.run(["slurmctld", "-V"], capture_output=True, text=True).stdout:
        return ""
    if not (ROOT / f"build/slurm-{release}/unpacked").exists():
        pytest.skip(f"needs Slurm {release}: {'Debian 12 has it' if release == '22.05' else 'sudo make slurm'}")
    return str(ROOT / f"build/slurm-{release}/root")


def _install(advice, etc):
    """Returns the lines for slurm.conf."""
    etc.mkdir(exist_ok=True)
    for file in filter(Path.is_file, advice.iterdir()):
        (etc / file.name).write_text(file.read_text().replace("/etc/slurm", str(etc)))
    lines = "".join(file.read_text() for file in advice.glob("s*-*.conf") if file.name != "shards-gres.conf")
    edits = re.findall(r"(?m)^# On the line of NodeName=(\S+), add (\S+) to the end of Gres=$", lines)
    script = (f"/^NodeName={node} /s/Gres=[^ ]*/&{gres}/\n" for nodes, gres in edits for node in expand_hosts(nodes))
    (etc / "slurm.sed").write_text("".join(script))
    return lines


def _edited(conf, line):
    if found := re.fullmatch(r"# On the line of (\S+), (?:set ((\w+)=\S+)|remove (\w+))", line):
        record, new, key = re.escape(found[1]), found[2] or "", found[3] or found[4]
        conf, count = re.subn(
            rf"(?m)^{record} .*", lambda old: re.sub(rf"(?i) {key}=\S+", "", old[0]) + f" {new}", conf
        )
        assert count == 1, line
        return conf
    if found := re.match(r"# Remove (?:the setting (\w+)|([^\s,]+))", line):
        return re.sub(rf"(?im)^{found[1] + '=' if found[1] else re.escape(found[2]) + ' '}.*", "", conf)
    # The test cluster has its spare nodes already, with their ports.
    if line.startswith(("#", "NodeName=")):
        return conf
    key = line.partition("=")[0]
    return f"{conf if key == 'PartitionName' else re.sub(rf'(?im)^{key}=.*', '', conf)}\n{line}\n"
