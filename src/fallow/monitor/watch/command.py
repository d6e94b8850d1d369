"""Running a command so that it cannot tell that it is wrapped."""

import errno
import os
import resource
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from fallow.model.errors import FallowError
from fallow.probes.proc_stat import read_small

_NAMES = "HUP INT QUIT TERM USR1 USR2 ALRM XCPU PWR URG WINCH CONT".split()
_PASSED_ON = frozenset({*(signal.Signals[f"SIG{n}"] for n in _NAMES), *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)})
_HARMLESS = {signal.SIGURG, signal.SIGWINCH, signal.SIGCONT}
# Slurm signals a step's processes one by one.
_BROADCAST_S = 0.05


class NotRun(FallowError):
    """The command could not be started. `exit_status` is the one that a shell would give."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT
        super().__init__(f"cannot run {program}: {'command not found' if missing else error.strerror}.")
        self.exit_status = 127 if missing else 126


def starting_environment() -> Mapping[bytes, bytes]:
    """The environment as this process got it, without what Python and Fallow have set since."""
    items = (read_small("/proc/self/environ") or b"").split(b"\0")
    return {name: value for item in items for name, _, value in [item.partition(b"=")] if name} or os.environb


class Command:
    """The wrapped command. It stays in this process group, so that it keeps the terminal."""

    def __init__(self, words: Sequence[str], environment: Mapping[bytes, bytes]) -> None:
        self._words, self._environment = list(words), environment
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._witness: _Witness | None = None
        self.pid = 0

    @contextmanager
    def passing_signals(self) -> Iterator[None]:
        """Block signals, for `wait` to pass on. Enter it before any thread starts, so that all inherit the mask."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._witness = _Witness()
        try:
            yield
        finally:
            self._witness.close()
            _take_pending()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def start(self) -> None:
        early = _take_pending() if self._witness else []
        if self._witness and early:
            self._witness.saw()
        try:
            self._spawn(self._words)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise NotRun(self._words[0], error) from error
            # A script with no #! line, which a shell would run itself.
            self._spawn(["/bin/sh", "-c", '"$0" "$@"', *self._words])
        for number in set(early) - _HARMLESS:
            os.kill(self.pid, number)

    def wait(self) -> tuple[int, resource.struct_rusage]:
        """The exit status, negative for a signal, and the resource usage."""
        while True:
            pid, status, usage = os.wait4(self.pid, os.WNOHANG if self._witness else 0)
            if pid:
                return os.waitstatus_to_exitcode(status), usage
            caught = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, 5)
            if caught and caught.si_signo != signal.SIGCHLD:
                self._pass_on(caught.si_signo)

    def _spawn(self, words: list[str]) -> None:
        if not words[0]:
            raise FileNotFoundError(errno.ENOENT, "")
        # Python ignores these two, and the command must not inherit that.
        restored = (signal.SIGPIPE, signal.SIGXFSZ)
        self.pid = os.posix_spawnp(words[0], words, self._environment, setsigmask=self._mask, setsigdef=restored)

    def _pass_on(self, first: int) -> None:
        """Forward signals, except those the command got directly (Ctrl-C, scancel): a second could cut a checkpoint."""
        assert self._witness
        time.sleep(_BROADCAST_S)
        numbers = [first, *_take_pending()]
        broadcast = self._witness.saw()
        with suppress(OSError):
            for number in numbers:
                if number not in broadcast or os.getpgid(self.pid) != os.getpgrp():
                    os.kill(self.pid, number)


class _Witness:
    """A sibling of the command with its signals blocked. Any that it has pending was sent to the whole group or job."""

    def __init__(self) -> None:
        self._process = self._start()

    def saw(self) -> set[int]:
        """The signals that came since the last call."""
        if not self._process:
            return set()
        status = read_small(f"/proc/{self._process.pid}/status") or b""
        mask = int((status.partition(b"ShdPnd:")[2].split() or [b"0"])[0], 16)
        if mask:
            self.close()
            self._process = self._start()
        return {number for number in _PASSED_ON if mask >> (number - 1) & 1}

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        try:
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        except OSError:
            return None


def _take_pending() -> list[int]:
    numbers = []
    while caught := signal.sigtimedwait(_PASSED_ON, 0):
        numbers.append(caught.si_signo)
    return numbers


def exit_like(status: int) -> int:
    """Die of the command's signal, if any, so that a shell or Slurm sees the same. Else return its status."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
