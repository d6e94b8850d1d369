"""A process that records the Python program that started it, so that sampling never waits for that program's GIL.

Many kernels let a process read only its descendants' memory. So the program opens that of itself and its workers, and
hands the descriptors over.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import msgspec

from fallow.model.samples.records import NS, Phase
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.sampling.supervisor import python_command
from fallow.monitor.watch.attached import CHECK_EVERY_S, Target, attached
from fallow.monitor.watch.traced import open_memory
from fallow.monitor.watch.watcher import Outcome

_READY, _STOP, _LONGEST_MESSAGE, _LONGEST_DELAY_S = b"ready", b"stop", 1 << 16, 20
_PHASES_A_MESSAGE, _MOST_UNSENT = 50, 100_000


class Sidecar:
    """The program's side. It is recorded into `file` from when this returns, until `stop`."""

    def __init__(self, file: IO[bytes], *, stacks: bool) -> None:
        (self._control, control), (self._opening, opening) = (
            socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2)
        )
        self._pid, self.has_stopped = os.getpid(), False
        self._phases, self._sent_ns, self._sending = list[Phase](), 0, threading.Lock()
        with control, opening:
            passed = [file.fileno(), control.fileno(), opening.fileno()]
            self._process = subprocess.Popen(
                python_command("fallow.monitor.watch.sidecar", *map(str, (self._pid, *passed, int(stacks)))),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
        self._server = threading.Thread(target=self._open_on_request, name="fallow-watch", daemon=True)
        self._server.start()
        self._receive()

    def add(self, phase: Phase) -> None:
        """Never waits. Phases go in batches, so that one for each step costs next to nothing."""
        if os.getpid() != self._pid:
            return
        self._phases.append(phase)
        if len(self._phases) >= _PHASES_A_MESSAGE or phase.end_ns - self._sent_ns > NS:
            self._sent_ns = phase.end_ns
            self._send_phases(0)

    def stop(self) -> Outcome:
        self.has_stopped = True
        if os.getpid() != self._pid:
            return Outcome(0, {}, "the block ended in a fork, while its parent is still recorded")
        self._send_phases(_LONGEST_DELAY_S)
        self._send(_STOP, _LONGEST_DELAY_S * (not self._phases))
        # A recorder that was slow to start has still to say that it is ready.
        while (answer := self._receive()) == _READY:
            continue
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LONGEST_DELAY_S)
        self._server.join(1)
        self._control.close()
        return msgspec.msgpack.decode(answer, type=Outcome) if answer else Outcome(0, {}, "the recorder ended early")

    def _send_phases(self, patience_s: float) -> None:
        with self._sending:
            while batch := self._phases[:_PHASES_A_MESSAGE]:
                if not self._send(msgspec.msgpack.encode(batch), patience_s):
                    # Of a recorder that has died, nothing is to be had anyway.
                    del self._phases[_MOST_UNSENT:]
                    return
                del self._phases[: len(batch)]

    def _send(self, message: bytes, patience_s: float) -> bool:
        with suppress(OSError):
            if self._waits_for(select.POLLOUT, patience_s):
                return bool(self._control.send(message, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT))
        return False

    def _waits_for(self, event: int, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._control, event)
        return bool(poll.poll(1000 * seconds))

    def _receive(self) -> bytes:
        with suppress(OSError):
            if self._waits_for(select.POLLIN, _LONGEST_DELAY_S):
                return self._control.recv(_LONGEST_MESSAGE)
        return b""

    def _open_on_request(self) -> None:
        with self._opening, suppress(OSError):
            while request := self._opening.recv(32):
                try:
                    opened, status = [open_memory(int(request))], 0
                except OSError as error:
                    opened, status = [], error.errno or 0
                socket.send_fds(self._opening, [b"%d" % status], opened)
                for descriptor in opened:
                    os.close(descriptor)


def _record(target: Target, file: IO[bytes], control: socket.socket, opening: socket.socket, stacks: bool) -> None:
    def ask_to_open(pid: int) -> int:
        opening.send(b"%d" % pid)
        status, opened, *_ = socket.recv_fds(opening, 32, 1)
        if not opened:
            raise OSError(int(status or 0), "not opened")
        return opened[0]

    with attached(target, file, SamplerOptions(), ask_to_open if stacks else None) as watcher:
        control.send(_READY)
        # The program's forks keep the socket open, so its end must be looked for.
        control.settimeout(CHECK_EVERY_S)
        while target.is_running():
            with suppress(TimeoutError):
                if (message := control.recv(_LONGEST_MESSAGE)) in (_STOP, b""):
                    break
                watcher.add(msgspec.msgpack.decode(message, type=list[Phase]))
    control.send(msgspec.msgpack.encode(Outcome(0, watcher.declined, watcher.problem)))


if __name__ == "__main__":
    # Slurm signals all of a step's processes, and the program may outlive that.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _pid, _file, _control, _opening, _stacks = map(int, sys.argv[1:])
    _sockets = socket.socket(fileno=_control), socket.socket(fileno=_opening)
    _record(Target(_pid), os.fdopen(_file, "wb", buffering=0), *_sockets, bool(_stacks))
