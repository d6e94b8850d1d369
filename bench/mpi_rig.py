"""Building and running MPI programs, whole or in interleaved blocks with and without Fallow, as mpi/blocks.c says."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

SOURCES = Path(__file__).with_name("mpi")
MPIS = {"openmpi": "Open MPI", "mpich": "MPICH"}
RANKS = 2
_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@dataclass(frozen=True)
class Estimate:
    """In per cent, with a 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self):
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


def ratio(above, below, less=0):
    """Of the sums, so that a rare stall counts in full. The interval is from resampling."""
    above, below = np.asarray(above), np.asarray(below)
    draws = np.random.default_rng(0).integers(len(above), size=(2000, len(above)))
    ends = np.percentile(above[draws].sum(axis=1) / below[draws].sum(axis=1), [2.5, 97.5])
    return Estimate(*(100 * (value - less) for value in (above.sum() / below.sum(), *ends)))


class Rounds:
    """The baseline's wait is all its time in blocking calls, transfers too, which can only lower `reclaimed`."""

    def __init__(self, table):
        seconds, in_mpi, work = table.reshape(-1, 3, 3).T
        self.count = len(seconds[0])
        self.slowdown = ratio(seconds[0], seconds[1:].mean(axis=0), less=1)
        self.itself = ratio(seconds[2], seconds[1], less=1)
        self.waits = ratio(in_mpi[1:].mean(axis=0), RANKS * seconds[1:].mean(axis=0))
        self.reclaimed = ratio(work[0], in_mpi[1:].mean(axis=0))


@dataclass(frozen=True)
class Program:
    """A block is `length` calls of MPI_Allreduce, and the first starts after `skip`."""

    mpi: str
    words: tuple
    length: int
    skip: int
    runs: int = 1
    binding: str = "core"

    def launch(self, *before):
        words = (f"mpirun.{self.mpi}", "--bind-to", self.binding, "-n", RANKS, *before, *self.words)
        return ["timeout", "900", *map(str, words)]


class Rig:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.built = cache(self._build)

    def _build(self, mpi, name, *flags):
        path = self.folder / f"{name}.{mpi}"
        subprocess.run([f"mpicc.{mpi}", "-O2", "-g", *flags, SOURCES / f"{name}.c", "-o", path], check=True)
        return path

    def run(self, words, **variables):
        environment = os.environ | _ROOT | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(words, env=environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def fallow(self, launch, *options, guest=None, **variables):
        if guest:
            command = f"{self._guest()} {guest}"
            options = (*options, "--guest", command)
            variables |= {"BENCH_COUNTERS": self.folder, "BENCH_GUEST": command}
            variables |= {"BENCH_STOPS": 1} if "sleep" in options else {}
            for counter in range(2 * RANKS):
                (self.folder / str(counter)).write_bytes(bytes(16))
        return self.run([sys.executable, "-m", "fallow", "mpi", *options, "--", *launch], **variables)

    def _guest(self):
        return self.built("mpich", "guest", "-O3")

    def start_guest(self, rank):
        """A computing guest with a core to itself."""
        (self.folder / str(rank)).write_bytes(bytes(16))
        variables = os.environ | {"BENCH_COUNTERS": str(self.folder), "FALLOW_RANK": str(rank)}
        core = sorted(os.sched_getaffinity(0))[rank]
        return subprocess.Popen(["taskset", "-c", str(core), self._guest(), "compute"], env=variables)

    def guests_work(self):
        return sum(np.fromfile(self.folder / str(rank), float, 1)[0] for rank in range(RANKS))

    def rounds(self, program, *options, guest=None):
        out = self.folder / "rounds"
        out.unlink(missing_ok=True)
        blocks = self.built(program.mpi, "blocks", "-shared", "-fPIC")
        launch = program.launch("sh", "-c", f'LD_PRELOAD={blocks}:$LD_PRELOAD exec "$0" "$@"')
        for seed in range(program.runs):
            cut = {"BENCH_LENGTH": program.length, "BENCH_SKIP": program.skip, "BENCH_SEED": seed, "BENCH_OUT": out}
            self.fallow(launch, *options, guest=guest, **cut)
        return Rounds(np.loadtxt(out))
