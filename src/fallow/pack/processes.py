"""Starting commands, following their processes, and ending them."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from fallow.formats.commands import Command
from fallow.model.errors import FallowError
from fallow.model.samples.records import Client
from fallow.monitor.attribution.processes import ProcessTable
from fallow.monitor.sampling.supervisor import python_command
from fallow.pack.guard import GRACE_S, MARK
from fallow.pack.tenants import Use
from fallow.probes.host_memory import HostMemory
from fallow.probes.proc_stat import read_queued_s
from fallow.probes.processes import Proc, signal_all
from fallow.system.shell import find_shell

_TAIL_BYTES = 1 << 16


@dataclass(eq=False)
class Child:
    """A command's shell, which leads a session. `members` are its live processes, wherever they have moved."""

    shell: subprocess.Popen[bytes]
    mark: bytes
    log: Path
    log_from: int
    start: datetime = field(default_factory=lambda: datetime.now(UTC))
    members: set[int] = field(default_factory=set)
    kill_at: float | None = None
    cpu_s: float = 0
    queued_s: dict[int, float] = field(default_factory=dict)

    def tail(self) -> bytes:
        """The end of this attempt's output."""
        try:
            with self.log.open("rb") as file:
                file.seek(max(self.log_from, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                return file.read(_TAIL_BYTES)
        except OSError:
            return b""

    def end(self, number: int) -> None:
        """Signal the command's processes. Any that outlast the grace time are killed."""
        if self.kill_at is None or number == signal.SIGKILL:
            self.kill_at = time.monotonic() + GRACE_S * (number != signal.SIGKILL)
            signal_all({pid for pid in self.members if _asked(os.getpgid, pid) != self.shell.pid}, number)
            with suppress(OSError):
                os.killpg(self.shell.pid, number)


class Processes:
    """The commands' processes. The guard process holds the files in `keep_open` until the last command has gone."""

    def __init__(self, environment: Mapping[bytes, bytes], keep_open: Sequence[int]) -> None:
        self._token, self._numbers = secrets.token_hex(8), count(1)
        self.environment = {**environment, MARK: f"{self._token}.0".encode()}
        self._shell = find_shell()
        self._table = ProcessTable(Proc())
        self._table.refresh()
        self._memory: dict[int, HostMemory] = {}
        self._children: dict[int, Child] = {}
        self._guard = subprocess.Popen(
            python_command("fallow.pack.guard", self._token),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=keep_open,
            start_new_session=True,
        )

    def start(self, command: Command, variables: Mapping[bytes, bytes], log: Path) -> Child:
        mark = f"{self._token}.{next(self._numbers)}".encode()
        try:
            with log.open("ab", buffering=0) as file:
                if file.tell():
                    file.write(b"\n--- fallow pack: run again ---\n")
                log_from = file.tell()
                shell = subprocess.Popen(
                    [*self._shell, "-c", "--", command.script],
                    env={**self.environment, **variables, MARK: mark},
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise FallowError(f"cannot start the command of line {command.line}: {where}{error.strerror}.") from error
        child = self._children[shell.pid] = Child(shell, mark, log, log_from, members={shell.pid})
        return child

    def refresh(self) -> None:
        for child in self._children.values():
            child.shell.poll()
        owners = {pid: child for child in self._children.values() for pid in child.members}
        for process in self._table.refresh()[0]:
            if process.pid not in owners and (owner := owners.get(process.stat.parent) or self._orphan_of(process.pid)):
                owners[process.pid] = owner
                owner.members.add(process.pid)
        for child in self._children.values():
            child.members = {p for p in child.members if (stat := self._table.proc.stat(p)) and not stat.is_zombie}
            if child.kill_at is not None and time.monotonic() > child.kill_at:
                signal_all(child.members, signal.SIGKILL)

    def use(self, child: Child, clients: Iterable[Client]) -> Use:
        stats = [stat for pid in child.members if (stat := self._table.proc.stat(pid))]
        cpu_before_s, queued_before_s = child.cpu_s, child.queued_s
        child.cpu_s = sum(stat.cpu_s for stat in stats)
        child.queued_s = {pid: read_queued_s(pid) for pid in child.members}
        held = [client.memory_mib for client in clients if client.pid in child.members and client.memory_mib]
        return Use(
            sum(held) if held else None,
            self._memory.setdefault(child.shell.pid, HostMemory(self._table.proc)).mib(stats),
            max(0.0, child.cpu_s - cpu_before_s),
            max([0.0, *(total_s - queued_before_s.get(pid, 0) for pid, total_s in child.queued_s.items())]),
        )

    def forget(self, child: Child) -> None:
        del self._children[child.shell.pid]
        self._memory.pop(child.shell.pid, None)

    def close(self) -> None:
        """Kill all commands, and wait while the guard searches for processes that were missed."""
        for child in self._children.values():
            child.end(signal.SIGKILL)
        self._guard.communicate()

    def _orphan_of(self, pid: int) -> Child | None:
        if (session := _asked(os.getsid, pid)) in self._children:
            return self._children[session]
        mark = (self._table.proc.environment(pid) or {}).get(MARK)
        return next((child for child in self._children.values() if child.mark == mark), None)


def _asked(question: Callable[[int], int], pid: int) -> int:
    try:
        return question(pid)
    except OSError:
        return 0
