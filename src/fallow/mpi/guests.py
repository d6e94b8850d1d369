"""Preparing a launch's guests, and collecting their results."""

import errno
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from fallow.formats.commands import read_commands
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.input_guards import decode_json
from fallow.mpi.claims import CLAIMS, TASKS
from fallow.mpi.keeper import GRACE_S, MARK, PLAN, RESULT_VERSION
from fallow.mpi.options import ReclaimOptions
from fallow.probes.processes import Proc, signal_all
from fallow.system.locks import take_lock
from fallow.system.shell import find_shell

Outcome = Literal["done", "failed", "out_of_memory", "too_many_processes", "interrupted", "crowded_out", "not_started"]
FAILURES = ("failed", "out_of_memory", "too_many_processes")
_LISTED = "listed.json"
_OWN_SETTINGS = ("OMPI_", "PMIX_MCA_", "PRTE_MCA_", "HYDRA_", "LD_PRELOAD")


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a guest or a task, as its keeper writes it."""

    format_version: int = RESULT_VERSION
    outcome: Outcome = "not_started"
    exit_status: int | None = None
    rank: int | None = None
    run_s: float | None = None
    cpu_s: float | None = None
    memory_limit_mib: int | None = None
    log: str | None = None


class Account(msgspec.Struct, frozen=True):
    """A keeper's totals. `taken_s` is time in which its guests ran although the rank was ready to.

    `lost_s` went to tasks that must start afresh. `keeper_s` is its own CPU time, and `slot` says which of the rank's
    cores it keeps.
    """

    cpu_s: float
    taken_s: float
    paused_s: float
    ended: bool
    guest: Result | None
    problem: str | None = None
    lost_s: float = 0
    keeper_s: float = 0
    slot: int = 0


class Guests:
    """A launch's guest or tasks. It holds the lock on the tasks' folder until it is closed."""

    def __init__(self, options: ReclaimOptions) -> None:
        self._options, self._lock = options, None
        self.tasks = [] if options.tasks is None else read_commands(options.tasks, "fallow mpi reclaim")
        if str(options.tasks) == "-" and not options.logs:
            raise InputError("tasks from standard input need a folder for their results. Name one with --logs.")
        self.logs = Path(options.logs or (f"{options.tasks}.reclaim" if self.tasks else "fallow-guests")).absolute()
        with attempting(f"write to {self.logs}", "Name another folder with --logs."):
            self.logs.mkdir(parents=True, exist_ok=True)
            if not os.access(self.logs, os.W_OK):
                raise PermissionError(errno.EACCES, "permission denied")
            if self.tasks:
                (self.logs / "results").mkdir(exist_ok=True)
                self._lock = (self.logs / "results" / ".lock").open("a")
        try:
            if self._lock and not take_lock(self._lock, self.logs, wait=False, required=False):
                raise InputError(f"another `fallow mpi reclaim` is at work in {self.logs}. Wait for it.")
            final = ("done",) if options.retry_failed else ("done", *FAILURES)
            self.due = [task for task in self.tasks if result_of(self.logs, task.key).outcome not in final]
        except FallowError:
            self.close()
            raise

    def prepare(self, folder: Path, variables: Mapping[str, str]) -> None:
        options = self._options
        plan = {
            "guest": options.guest,
            "shell": find_shell(),
            "folder": str(Path.cwd()),
            "logs": str(self.logs),
            "memory_mib": options.guest_memory_mib,
            "budget_pct": options.budget_pct if options.strategy == "adaptive" else None,
            "variables": {name: value for name, value in variables.items() if name.startswith(_OWN_SETTINGS)},
            "host": os.uname().nodename,
            "pid": os.getpid(),
        }
        (folder / PLAN).write_text(json.dumps(plan))
        lines = ([task.key, f"{task.line:04}-{task.key}.log", os.fsdecode(task.script)] for task in self.due)
        (folder / TASKS).write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / _LISTED).write_text(json.dumps([(task.line, task.text, task.key) for task in self.tasks]))
        (folder / CLAIMS).mkdir()
        root = str(Path(__file__).parents[2])
        code = f"import sys; sys.path.append({root!r}); import fallow.mpi.keeper as k; k.main()"
        # Without `site`, Python starts in half the time.
        keeper = shlex.join([sys.executable, "-S", "-P", "-c", code])
        script = f"unset LD_PRELOAD; export {MARK}={shlex.quote(str(folder))}\nexec 3<&0\n{keeper} <&3 2>/dev/null &\n"
        (folder / "keeper").write_bytes(os.fsencode(script))

    def close(self) -> None:
        if self._lock:
            self._lock.close()


def result_of(logs: Path, key: str) -> Result:
    """A task's result. One that cannot be read counts as none, so that the task runs again."""
    path = logs / "results" / f"{key}.json"
    try:
        result = decode_json(path.read_bytes(), Result)
    except (OSError, ValueError):
        return Result()
    if result.format_version > RESULT_VERSION:
        raise InputError(f"{path} is from a newer Fallow. Upgrade, or name another folder with --logs.")
    return result


def read_tasks(folder: Path, logs: Path) -> list[tuple[int, str, Result]]:
    """The line, text and latest result of each task of the launch's file."""
    try:
        listed = decode_json((folder / _LISTED).read_bytes(), list[tuple[int, str, str]])
    except (OSError, ValueError):
        return []
    return [(line, text, result_of(logs, key)) for line, text, key in listed]


def end_guests(folder: Path) -> None:
    """End any keepers and guests left over, as when ranks outlive their launcher or a keeper was killed."""
    proc, mark = Proc(), os.fsencode(folder)

    def left() -> set[int]:
        return proc.marked(MARK.encode(), mark.__eq__)

    def keepers(pids: set[int]) -> set[int]:
        return {pid for pid in pids if b"FALLOW_RANK" not in (proc.environment(pid) or {})}

    signal_all(keepers(left()), signal.SIGTERM)
    deadline = time.monotonic() + GRACE_S + 1
    while time.monotonic() < deadline and (keepers(left()) or not all(a.ended for a in read_accounts(folder))):
        time.sleep(0.02)
    while (pids := left()) and time.monotonic() < deadline + 2:
        signal_all(pids, signal.SIGKILL)
        time.sleep(0.02)


def read_accounts(folder: Path) -> list[Account]:
    accounts = []
    for path in folder.glob("launch-*/*.guests"):
        with suppress(OSError, ValueError):
            accounts.append(decode_json(path.read_bytes(), Account))
    return accounts
