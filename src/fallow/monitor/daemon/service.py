"""The monitor: a recorder, a spool, a writer, a publisher and an endpoint."""

import logging
import os
import random
import signal
import socket
import struct
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from fallow.model.errors import FallowError
from fallow.model.samples.node_state import PUBLISH_EVERY_S
from fallow.model.samples.records import NS, Header, Record
from fallow.model.units import counted
from fallow.monitor.attribution.census import NodeCensus
from fallow.monitor.attribution.hooks import Hooks
from fallow.monitor.attribution.jobs import JobTable
from fallow.monitor.attribution.processes import ProcessTable
from fallow.monitor.daemon import exporter
from fallow.monitor.daemon.activity import Activity
from fallow.monitor.daemon.publisher import Publisher
from fallow.monitor.daemon.spool import Spool, closed_segments
from fallow.monitor.daemon.writer_launch import WriterLauncher
from fallow.monitor.options import MonitorOptions, this_node
from fallow.monitor.sampling.messages import Found
from fallow.monitor.sampling.recorder import Recorder
from fallow.probes.processes import Proc
from fallow.slurm.gres import find_numbering

CLAIM_PREFIX = "fallow-monitor-"
_LAST_WRITE_S = 30
# Waking Python is most of the cost, so frames are as long as they can be while a kill still loses under 2 s.
_FRAME_MS, _FRAMES_A_LIST = 1500, 2
_log = logging.getLogger("fallow.monitor")


class Daemon:
    def __init__(self, store: Path, options: MonitorOptions, writer: list[str], state_writer: list[str]) -> None:
        self._store, self._options = store, options
        self._node = options.node or this_node()
        self._launcher = WriterLauncher(writer)
        self._publisher, self._activity = Publisher(state_writer), Activity()
        self._publish_at_ns = 0
        self._recent = exporter.Recent()
        self._announced: Found | None = None
        # Nodes that start together must not write together.
        self._flush_ns = options.flush_s * random.uniform(0.5, 1) * NS

    def run(self) -> None:
        """Run until SIGTERM, SIGINT or SIGHUP."""
        options = self._options
        with ExitStack() as cleanup:
            numbering = find_numbering(self._node, options.gres_conf)
            cleanup.enter_context(self._claim_node())
            self._spool = Spool(options.spool_folder(), options.spool_mib << 20)
            cleanup.callback(lambda: self._launcher.finish(self._spool.closed_count, _LAST_WRITE_S))
            cleanup.callback(self._spool.close)
            cleanup.callback(self._publisher.close)
            with suppress(OSError):
                options.hooks.mkdir(0o750, exist_ok=True)
            table = ProcessTable(Proc())
            jobs = JobTable(table, Hooks(options.hooks), options.node)
            census = NodeCensus(table, jobs, numbering)
            sampler = replace(options.sampler, frame_ms=_FRAME_MS, frames_a_list=_FRAMES_A_LIST)
            self._recorder = Recorder("monitor", self._node, sampler, census, self._write, self._is_due)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
                    cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: self._recorder.stop()))
            _log.info("Monitoring %s into %s, through %s.", self._node, self._store, self._spool.folder)
            if options.listen is not None:
                self._listen(cleanup)
            self._recorder.run(self._between)
        _log.info("Stopped.")

    def _write(self, records: Sequence[Record]) -> None:
        self._spool.write(records)
        self._recent.take(records)
        self._activity.take(records)
        if records and isinstance(records[0], Header) and self._spool.closed_count > 1:
            self._flush_ns = self._options.flush_s * NS

    def _is_due(self, age_ns: int) -> bool:
        return age_ns >= self._flush_ns - NS // 2 or self._spool.segment_is_large

    def _between(self) -> None:
        found = self._recorder.supervisor.found
        if found is not self._announced and (found.devices or found.declined):
            if found != self._announced:
                _announce(found)
            self._announced = found
        # The first writer waits for the sampler, and so shows within seconds whether the store can be reached.
        if self._spool.closed_count or self._recorder.ready.is_set():
            self._launcher.tend(self._spool.closed_count)
        # Before the first survey of the node, every GPU would seem free.
        if self._recorder.ready.is_set():
            self._publish()

    def _publish(self) -> None:
        """Publish the state when due, and at once when a GPU wakes, since its job may be about to be cancelled."""
        now_ns = time.monotonic_ns()
        if now_ns >= self._publish_at_ns or self._activity.woke:
            # This is asked only once a frame, so the frame that is nearest to the time counts as due.
            self._publish_at_ns = now_ns + round((min(PUBLISH_EVERY_S, self._options.flush_s) - _FRAME_MS / 2000) * NS)
            with self._recorder.lock:
                state = self._activity.state(self._recorder.holdings, now_ns)
            self._publisher.publish(state)

    def _listen(self, cleanup: ExitStack) -> None:
        host, port = self._options.address()
        try:
            endpoint = exporter.Endpoint(host, port, self._state)
        except OSError as error:
            _log.warning("No Prometheus endpoint: cannot listen on %s (%s).", self._options.listen, error.strerror)
        else:
            cleanup.callback(endpoint.close)
            _log.info("Metrics are at http://%s:%d/metrics", f"[{host}]" if ":" in host else host, endpoint.server_port)

    def _state(self) -> exporter.MonitorStatus:
        figures = {
            "sampler_restarts_total": (self._recorder.supervisor.restarts, "Times that the sampler hung or crashed."),
            "spool_segments": (float(len(closed_segments(self._spool.folder))), "Segments that wait for the store."),
            "spool_dropped_segments_total": (self._spool.dropped_count, "Segments lost because the spool was full."),
        }
        if self._launcher.last_success:
            figures["store_written_timestamp_seconds"] = self._launcher.last_success, "The last write to the store."
        with self._recorder.lock:
            return exporter.MonitorStatus(self._recent, self._recorder.holdings.standing(), figures)

    def _claim_node(self) -> socket.socket:
        """Lock this node and store, or two monitors would store every sample twice. The lock is an abstract socket,
        which dies with its process. Any user could bind it first, so only root's and this user's count.
        """
        name = f"\0{CLAIM_PREFIX}{zlib.crc32(os.fsencode(f'{self._node} {self._store}')):08x}"
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(name)
            claim.listen()
        except OSError:
            claim.setblocking(False)
            if not claim.connect_ex(name):
                pid, uid, _ = struct.unpack("3i", claim.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid in (0, os.geteuid()):
                    claim.close()
                    problem = f"a monitor (process {pid}) already records {self._node} in {self._store}."
                    raise FallowError(f"{problem} Stop it first.") from None
        return claim


def _announce(found: Found) -> None:
    if not found.devices:
        _log.warning("No GPU was found, so only jobs' CPU time and memory and the network are recorded.")
    else:
        probes = ", ".join(sorted({device.probe for device in found.devices if device.probe}))
        _log.info("Sampling %s with %s.", counted(len(found.devices), "GPU"), probes or "no probe")
    if lacking := sum("sm_active_pct" not in device.metrics for device in found.devices):
        _log.warning("SM activity is not measured on %s. `fallow doctor` says why.", counted(lacking, "GPU"))
