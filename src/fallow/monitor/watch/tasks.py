"""`watch` as one of many tasks that srun starts: sharing a node's GPUs out, and putting the recordings together."""

import os
import shutil
import socket
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fallow.monitor.options import this_node
from fallow.slurm.ids import is_number
from fallow.system.access import privately

# Slurm numbers the batch, external and interactive steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Task:
    """`step` names the job step, and is the same for all of its `count` tasks."""

    step: str
    rank: int
    count: int
    first_on_node: bool


def is_in_step(variables: Mapping[str, str]) -> bool:
    """Whether srun started this process, other than as a job's interactive shell."""
    return is_number(step := variables.get("SLURM_STEP_ID", "")) and int(step) < _SPECIAL_STEPS


def task_of(variables: Mapping[str, str]) -> Task | None:
    """This process's srun task, or None unless srun started several."""
    job, step, rank, count = (
        variables.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS")
    )
    if not (is_in_step(variables) and all(is_number(text) for text in (job, rank, count))) or int(count) < 2:
        return None
    restart = variables.get("SLURM_RESTART_COUNT", "")
    name = f"{job}.{step}" + (f".{restart}" if is_number(restart) else "")
    return Task(name, int(rank), int(count), variables.get("SLURM_LOCALID", "0") == "0")


def cpus_on_node(variables: Mapping[str, str], task: Task | None) -> int | None:
    """The CPUs that Slurm gave on this node. None outside a job, and for a task that is watched apart from its step."""
    cpus = variables.get("SLURM_CPUS_ON_NODE", "")
    return int(cpus) if is_number(cpus) and (task or not task_of(variables)) else None


class Claims:
    """Lets only one task sample a GPU that several can see. When that task ends, another takes over."""

    def __init__(self, task: Task | None) -> None:
        self._task = task
        self._held: dict[str, socket.socket] = {}

    def take(self, uuid: str) -> bool:
        if not self._task or uuid in self._held:
            return True
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0fallow-watch-{os.getuid()}-{self._task.step}-{zlib.crc32(f'{this_node()} {uuid}'.encode())}")
        except OSError:
            claim.close()
            return False
        self._held[uuid] = claim
        return True

    def release(self) -> None:
        for claim in self._held.values():
            claim.close()


class Meeting:
    """A folder that all tasks can reach. No task waits for another: the last to leave its recording gets them all."""

    def __init__(self, task: Task, parent: Path) -> None:
        self._task = task
        self.folder = parent.absolute() / f"fallow-watch-{task.step}"

    def leave(self, recording: IO[bytes]) -> list[Path] | None:
        """Add this task's recording. Returns the recordings of all tasks if it was the last, else None."""
        self.folder.mkdir(exist_ok=True)
        partial = self.folder / f".{self._task.rank}"
        recording.seek(0)
        with open(partial, "wb", opener=privately) as copy:
            shutil.copyfileobj(recording, copy)
        partial.rename(self.folder / f"task-{self._task.rank:06}.fallow")
        parts = sorted(self.folder.glob("task-*.fallow"))
        if len(parts) < self._task.count:
            return None
        # Two tasks may finish at once, and only one of them can rename the first part.
        try:
            return [parts[0].rename(self.folder / "first.fallow"), *parts[1:]]
        except FileNotFoundError:
            return None

    def clear(self) -> None:
        with suppress(OSError):
            shutil.rmtree(self.folder)
