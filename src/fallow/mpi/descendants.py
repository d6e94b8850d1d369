"""A keeper's descendants. Like the keeper, it loads only the standard library: one runs beside every rank."""

import ctypes
import os
import resource
import signal
import time
from contextlib import suppress
from typing import NoReturn

from fallow.probes.proc_stat import Stat, read_all, read_stat

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SA_FLAGS_AT, _SA_NOCLDSTOP = 34, 1
_libc = ctypes.CDLL(None)


class Descendants:
    """This process's descendants. It adopts orphans as a subreaper, so no guest escapes by forking."""

    def __init__(self) -> None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        self._settled: dict[int, tuple[set[int], int, int]] = {}

    def start(self, words: list[bytes], environment: dict[bytes, bytes], log: int, cores: set[int]) -> int:
        """Start a guest. Returns its process id, which is also that of its process group."""
        settled, settling = os.pipe()
        pid = os.fork() or _become_guest(words, environment, log, cores, settling)
        os.close(settling)
        # Wait until the child is set up. Before that, a signal would meet the keeper's handlers, or miss the group.
        os.read(settled, 1)
        os.close(settled)
        return pid

    def members(self) -> list[Stat]:
        everyone = [] if self._lists_children else list(filter(None, map(read_stat, _ids_in("/proc"))))
        found: list[Stat] = []
        parents = [(os.getpid(), 1)]
        for parent, threads in parents:
            if self._lists_children:
                lists = (read_all(f"/proc/{parent}/task/{task}/children") for task in _tasks(parent, threads))
                children = list(filter(None, map(read_stat, map(int, b" ".join(lists).split()))))
            else:
                children = [child for child in everyone if child.parent == parent]
            found += children
            parents += [(child.pid, child.threads) for child in children]
        return found

    def confine(self, members: list[Stat], cores: set[int]) -> None:
        """Pin all guests to these cores at idle priority, whatever they have asked for since."""
        before = self._settled
        self._settled = {member.pid: (cores, member.session, member.threads) for member in members}
        for member in members:
            if member.core in cores and before.get(member.pid) == self._settled[member.pid]:
                continue
            for task in _tasks(member.pid, member.threads):
                with suppress(OSError):
                    _give_way(task, cores)
            if member.session != os.getsid(0):
                # A separate session competes with the rank's as an equal, unless its whole autogroup is made nice.
                _write(f"/proc/{member.pid}/autogroup", "19")

    def signal(self, number: int, members: list[Stat]) -> None:
        for member in members:
            with suppress(OSError):
                os.kill(member.pid, number)

    def reap(self) -> dict[int, int]:
        """The exit status of each child that has ended, negative for a signal."""
        ended = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        return ended

    def end(self, grace_s: float) -> dict[int, int]:
        """End all guests, and return their exit statuses. Gives up after some seconds if the kernel holds one."""
        ended, deadline = self.reap(), time.monotonic() + grace_s
        if grace_s:
            self.signal(signal.SIGTERM, members := self.members())
            self.signal(signal.SIGCONT, members)
        while (members := self.members()) and time.monotonic() < deadline + 10:
            if time.monotonic() >= deadline:
                self.signal(signal.SIGKILL, members)
            time.sleep(0.005 if time.monotonic() < deadline + 0.1 else 0.1)
            ended |= self.reap()
        return ended

    def cpu_s(self, members: list[Stat]) -> float:
        reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
        return reaped.ru_utime + reaped.ru_stime + sum(member.cpu_s for member in members)


def ignore_stops() -> None:
    """Sets SA_NOCLDSTOP on the handler of SIGCHLD, which Python cannot. A guest stops at every wait."""
    action = (ctypes.c_int * 64)()
    _libc.sigaction(signal.SIGCHLD, None, action)
    action[_SA_FLAGS_AT] |= _SA_NOCLDSTOP
    _libc.sigaction(signal.SIGCHLD, action, None)


def _become_guest(
    words: list[bytes], environment: dict[bytes, bytes], log: int, cores: set[int], settling: int
) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        # If memory runs out after all, the kernel takes the guest first.
        _write("/proc/self/oom_score_adj", "1000")
        os.close(settling)
        _give_way(0, cores)
        os.execve(words[0], words, environment)
    except BaseException as error:
        os.write(2, f"fallow: cannot start the guest: {error}\n".encode())
    finally:
        os._exit(126)


def _give_way(task: int, cores: set[int]) -> None:
    os.sched_setaffinity(task, cores)
    os.sched_setscheduler(task, os.SCHED_IDLE, os.sched_param(0))


def _write(path: str, text: str) -> None:
    with suppress(OSError), open(path, "w") as file:
        file.write(text)


def _ids_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except OSError:
        return []


def _tasks(pid: int, threads: int) -> list[int]:
    return [pid] if threads <= 1 else _ids_in(f"/proc/{pid}/task")
