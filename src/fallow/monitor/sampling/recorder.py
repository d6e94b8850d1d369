"""Turning the sampler's messages, and surveys of the node, into segments of records."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, Protocol

from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import FORMAT_VERSION, NS, Client, Clients, Gap, Header, Record, Ticks, Trouble
from fallow.monitor.attribution.holdings import Holdings, Survey
from fallow.monitor.sampling.messages import SLOW_INTERVAL_MS, Failed, Found, SamplerOptions, Sampling
from fallow.monitor.sampling.supervisor import Event, Supervisor

_SMALLEST_STEP_NS = NS // 2
_log = logging.getLogger("fallow.monitor")


class Census(Protocol):
    def choose(self, devices: Sequence[Device]) -> Sequence[Device]:
        """Which of the node's devices to sample. It is asked again every second or so."""

    def survey(self, devices: Sequence[Device], clients: Sequence[Client]) -> Survey: ...


def clock_offset_ns() -> int:
    """The Unix time of monotonic zero. The larger of two tries, since a delay between the calls makes it too small."""
    return max(time.time_ns() - time.monotonic_ns(), time.time_ns() - time.monotonic_ns())


class Recorder:
    """`write` gets the records, from two threads but never at once. `is_due` says when to start a new segment."""

    def __init__(
        self,
        source: Literal["monitor", "watch"],
        node: str,
        options: SamplerOptions,
        census: Census,
        write: Callable[[Sequence[Record]], None],
        is_due: Callable[[int], bool],
    ) -> None:
        self.supervisor = Supervisor(options)
        self.holdings = Holdings()
        self.lock = threading.RLock()
        # Set after the first survey of the node.
        self.ready = threading.Event()
        self._source, self._node, self._options = source, node, options
        self._census, self._write, self._is_due = census, write, is_due
        self._looks: queue.SimpleQueue[Clients | None] = queue.SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._stopping = self._stopped = False
        self._chosen: Sequence[Device] | None = None
        self._outage: Trouble | None = None
        self._until_ns = time.monotonic_ns()
        self._begin((), clock_offset_ns())

    def run(self, between: Callable[[], None] = lambda: None) -> None:
        """Record until `stop` is called. `between` is called after each frame."""
        # Reading /proc can block on a process that is stuck in the shared file system.
        looker = threading.Thread(target=self._look, daemon=True)
        looker.start()
        try:
            while not self._stopping:
                self._handle(self.supervisor.poll(self._woken.fileno()))
                self._choose()
                between()
        finally:
            self._handle(self.supervisor.stop())
            self._looks.put(None)
            looker.join(1)
            with self.lock:
                self._write([Ticks(max(self._until_ns, time.monotonic_ns()))])
                self._stopped = True
            self._woken.close()
            self._wake.close()

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler, and from any thread."""
        if not self._stopping:
            self._stopping = True
            with suppress(OSError):
                self._wake.send(b".")

    def _choose(self) -> None:
        if self._chosen is not None and (chosen := self._census.choose(self.supervisor.found.devices)) != self._chosen:
            self._chosen = chosen
            self.supervisor.choose(chosen)

    def _handle(self, events: list[Event]) -> None:
        with self.lock:
            for event in events:
                match event:
                    case Ticks():
                        self._advance(event)
                    case Clients():
                        self._looks.put(event)
                    case Found():
                        self._chosen = self._census.choose(event.devices)
                        self.supervisor.choose(self._chosen)
                    case Sampling():
                        self._resume(event.devices)
                    case Trouble():
                        _log.warning("Samples are missing: %s.", event.reason)
                        self._outage = event if event.card is None else self._outage
                        self._write([event])
                    case Failed():
                        pass
                    case _:
                        self._write([event])
            # Jobs hold their GPUs while nothing is sampled, too.
            if self._outage and not events:
                self._advance(Ticks(time.monotonic_ns()))

    def _resume(self, devices: tuple[Device, ...]) -> None:
        self._outage = None
        if devices != self._header.devices:
            self._advance(Ticks(time.monotonic_ns()))
            self._begin(devices, self._header.clock_ns)

    def _advance(self, ticks: Ticks) -> None:
        clock_ns = clock_offset_ns()
        if abs(step_ns := clock_ns - self._header.clock_ns) >= _SMALLEST_STEP_NS:
            reason = f"the clock stepped by {step_ns / NS:+.1f} s"
            _log.warning("Times jump: %s.", reason)
            self._begin(self._header.devices, clock_ns)
            self._write([Gap(self._until_ns - max(0, step_ns), self._until_ns, reason)])
        self._write([ticks])
        self._until_ns = max(self._until_ns, ticks.until_ns)
        if self._is_due(self._until_ns - self._header.start_ns):
            self._begin(self._header.devices, self._header.clock_ns)

    def _begin(self, devices: tuple[Device, ...], clock_ns: int) -> None:
        self._header = Header(
            format_version=FORMAT_VERSION,
            source=self._source,
            node=self._node,
            start_ns=self._until_ns,
            clock_ns=clock_ns,
            interval_ms=self._options.interval_ms,
            slow_interval_ms=SLOW_INTERVAL_MS,
            metrics=METRICS,
            devices=devices,
        )
        outage = [Trouble(self._until_ns, self._outage.reason)] if self._outage else []
        self._write([self._header, *self.holdings.standing(), *self.supervisor.aside(), *outage])

    def _look(self) -> None:
        """Survey the node after each list of the GPUs' processes, or on a timer while the sampler is down."""
        clients: Sequence[Client] = ()
        going, failed = True, False
        while going:
            with suppress(queue.Empty):
                news = [self._looks.get(timeout=self._options.frame_ms * self._options.frames_a_list / 1000 + 1)]
                news += [self._looks.get() for _ in range(self._looks.qsize())]
                going = None not in news
                clients = next((item.clients for item in reversed(news) if item), clients)
            try:
                survey = self._census.survey(self.supervisor.found.devices, clients)
                failed = False
            except Exception as error:
                if not failed:
                    _log.warning("Cannot tell whose GPUs these are: %r", error)
                failed = True
                survey = Survey.of_unknown_holders(self.supervisor.found.devices)
            with self.lock:
                if not self._stopped:
                    self._write(self.holdings.apply(survey))
            self.ready.set()
