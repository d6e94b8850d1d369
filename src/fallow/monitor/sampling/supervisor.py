"""Keeping a sampler alive. A GPU call that hangs or crashes takes only that process with it."""

import fcntl
import mmap
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from fallow.model.samples.devices import Device
from fallow.model.samples.records import Ticks, Trouble
from fallow.monitor.sampling.messages import NO_GPU, Failed, Found, Message, SamplerOptions, Sampling
from fallow.probes.base import unanswering
from fallow.system.checksummed_records import Unframer
from fallow.system.files import file_in_memory

# Silence is counted in polls and not by the clock, so that a suspended job's sampler is not taken for hung.
_HUNG_S, _HUNG_AT_START_S = 5, 30
_STRIKES, _SET_ASIDE_S = 2, 1800
_STABLE_S, _LONGEST_PAUSE_S = 300, 60
_MOST_UNKILLABLE = 3
_PIPE_BYTES = 1 << 20
Event = Message | Trouble


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module in this Python. -P keeps the user's working folder off the module path."""
    return [sys.executable, "-P", "-m", module, *arguments]


class _Child:
    def __init__(self, options: SamplerOptions) -> None:
        self.unframer: Unframer[Message] = Unframer(Message)
        self.started = time.monotonic()
        self.patience_s: float = _HUNG_AT_START_S
        self.error: str | None = None
        board = file_in_memory("fallow-board")
        self.pipe, out = os.pipe()
        try:
            os.write(board, bytes([NO_GPU]))
            self.board = mmap.mmap(board, 1)
            # A deep pipe lets the sampler go on for minutes while the disk stalls.
            with suppress(OSError):
                fcntl.fcntl(out, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            arguments = msgspec.json.encode(options).decode(), str(out), str(board)
            self.process = subprocess.Popen(
                python_command("fallow.monitor.sampling.sampler", *arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=(out, board),
                start_new_session=True,
            )
        except OSError:
            os.close(self.pipe)
            raise
        finally:
            os.close(out)
            os.close(board)
        assert self.process.stdin
        self.orders = self.process.stdin

    def read(self) -> list[Message] | None:
        """The next messages, or None once the sampler has closed its pipe."""
        data = os.read(self.pipe, 1 << 16)
        return self.unframer.feed(data) if data else None

    def end(self, grace_s: float) -> None:
        """End the sampler, waiting only briefly: a process that is stuck in the driver outlives even a kill."""
        self.orders.close()
        os.close(self.pipe)
        for wait_s in (grace_s, 0.2):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(wait_s)
            self.process.kill()


class Supervisor:
    """A GPU that stops the sampler twice is set aside for half an hour, so that the others are still measured."""

    def __init__(self, options: SamplerOptions) -> None:
        self._options = options
        self._wait_s = options.frame_ms / 1000 + 0.25
        self._child: _Child | None = None
        self._unkillable: list[subprocess.Popen[bytes]] = []
        self._strikes: Counter[int] = Counter()
        self._aside_until: dict[int, float] = {}
        self._pause_s = self._start_at = 0.0
        self.found = Found((), {})
        self.restarts = 0

    def poll(self, wake: int) -> list[Event]:
        """The new events. Waits for little more than a frame, or until `wake` can be read."""
        if self._aside_until and min(self._aside_until.values()) < time.monotonic():
            self._aside_until.clear()
            return self.stop()
        if not self._child:
            select.select([wake], (), (), min(self._wait_s, max(0, self._start_at - time.monotonic())))
            return self._start() if time.monotonic() >= self._start_at else []
        child = self._child
        ready = select.select([child.pipe, wake], (), (), self._wait_s)[0]
        if child.pipe not in ready:
            child.patience_s -= 0 if ready else self._wait_s
            return [] if child.patience_s > 0 else self._lose(child, hung=True)
        messages = child.read()
        if messages is None:
            return self._lose(child, hung=False)
        for message in messages:
            if isinstance(message, Found):
                self.found = message
            elif isinstance(message, Failed):
                child.error = message.error
        child.patience_s = _HUNG_S
        return list(messages)

    def choose(self, devices: Iterable[Device]) -> None:
        if self._child:
            with suppress(OSError):
                self._child.orders.write(msgspec.json.encode([device.uuid for device in devices]) + b"\n")

    def stop(self) -> list[Event]:
        """Ends the sampler, and returns its last samples."""
        child, self._child = self._child, None
        if not child:
            return []
        child.orders.close()
        events: list[Event] = []
        while select.select([child.pipe], (), (), 1)[0] and (messages := child.read()) is not None:
            events += [message for message in messages if isinstance(message, Ticks | Sampling)]
        child.end(0.5)
        return events

    def aside(self) -> list[Trouble]:
        now = time.monotonic_ns()
        return [Trouble(now, "the card is set aside, because calls to it hang or crash", c) for c in self._aside_until]

    def _start(self) -> list[Event]:
        self._unkillable = [process for process in self._unkillable if process.poll() is None]
        if len(self._unkillable) >= _MOST_UNKILLABLE:
            return self._pause("the driver hangs, and earlier samplers cannot be ended")
        skipped = tuple(
            device
            for gpu in self._aside_until
            for device in [known for known in self.found.devices if known.index == gpu] or [unanswering(gpu)]
        )
        try:
            self._child = _Child(replace(self._options, probes=replace(self._options.probes, skipped=skipped)))
        except OSError as error:
            return self._pause(f"the sampler could not start ({error.strerror})")
        return []

    def _lose(self, child: _Child, *, hung: bool) -> list[Event]:
        self._child = None
        gpu = child.board[0]
        child.end(0 if hung else 2)
        status = child.process.poll()
        if status == 0 and not hung:
            return [Trouble(time.monotonic_ns(), "the GPUs or their probes changed")]
        if status is None:
            self._unkillable.append(child.process)
        self.restarts += 1
        if time.monotonic() - child.started > _STABLE_S:
            self._pause_s = 0
            self._strikes = Counter({gpu: n for gpu, n in self._strikes.items() if n >= _STRIKES})
        if hung:
            reason = "a GPU call hung"
        elif status and status < 0:
            reason = f"the sampler died ({signal.strsignal(-status)})"
        else:
            reason = f"the sampler failed ({child.error or f'status {status}'})"
        if gpu == NO_GPU:
            return self._pause(reason)
        self._strikes[gpu] += 1
        if self._strikes[gpu] >= _STRIKES:
            self._aside_until[gpu] = time.monotonic() + _SET_ASIDE_S
        return [*self._pause(f"{reason} on GPU {gpu}"), *self.aside()]

    def _pause(self, reason: str) -> list[Event]:
        self._start_at = time.monotonic() + self._pause_s
        self._pause_s = min(_LONGEST_PAUSE_S, self._pause_s * 2 + 0.25)
        return [Trouble(time.monotonic_ns(), reason)]
