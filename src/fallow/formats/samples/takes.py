"""Decoding what a recorder wrote. The monitor's writer loads this at each delivery, so it must not load NumPy."""

import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl
from msgspec.structs import astuple

from fallow.formats.text.files import Content, OnDisk, chunks_of
from fallow.model.errors import InputError
from fallow.model.input_guards import FREE_MIB, MOST_RATIO
from fallow.model.notices import Notice
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import Recording, table
from fallow.model.samples.records import (
    FORMAT_VERSION,
    NS,
    Began,
    Checkup,
    Clients,
    Ended,
    Frame,
    Gap,
    Header,
    Holder,
    Holding,
    HostUse,
    Member,
    Phase,
    Record,
    Threads,
    Ticks,
    Traffic,
    Trouble,
)
from fallow.model.samples.threads import PACKED
from fallow.model.units import DAY, counted
from fallow.system.checksummed_records import GZIP, Unframer

_CHUNK_BYTES, _LONGEST_NAME = 1 << 16, 253
# Nanoseconds reach this in the year 2116, and two such numbers still add up in 64 bits.
_MOST, _LONGEST_NS = 2**62, 1000 * DAY * NS
GROWING_S = 30


def read_takes(data: Content | OnDisk, source: str) -> list["Take"]:
    """Splits a file into takes. A file from `watch` under srun has one for each task."""
    takes = [Take(data, 0, source)]
    while _is_gzip(data, offset := takes[-1].end_offset):
        takes.append(Take(data, offset, source))
    return takes


def _is_gzip(data: Content | OnDisk, offset: int) -> bool:
    return next(chunks_of(data, offset, len(GZIP)), b"") == GZIP


class Take:
    """The output of one recorder. A first pass finds who held which GPU, since later records can change that.
    Iterating then yields one segment at a time, so that a week's samples are never in memory together."""

    def __init__(self, data: Content | OnDisk, offset: int, source: str) -> None:
        self._data, self._offset, self._source = data, offset, source
        self.end_offset = len(data)
        self.headers: list[Header] = []
        self.began: Began | None = None
        self.ended: Ended | None = None
        self.until_ns = 0
        self.phases: list[Phase] = []
        self.holders: dict[str, Holder] = {}
        self._holdings: dict[tuple[str, str, int], Holding] = {}
        self._is_possible = True
        unframer = Unframer[Record](Record)
        for record in self._records(unframer):
            self._note(record)
        self._damaged_bytes, self._unknown = unframer.damaged_bytes, unframer.unknown
        if not self.headers:
            problem = "comes from a newer Fallow" if self._unknown else "has lost its header"
            raise InputError(f"{source}: the recording {problem}, and cannot be read.")
        if (version := max(header.format_version for header in self.headers)) > FORMAT_VERSION:
            raise InputError(f"{source} has format version {version}. Upgrade Fallow to read it.")
        if not self._is_possible or not all(map(self._is_in_living_memory, self.headers)):
            raise InputError(f"{source}: the recording has impossible times or sizes, and cannot be read.")

    def _is_in_living_memory(self, header: Header) -> bool:
        """Whether the times are plausible. Summaries have a row per minute, so an absurd span would fill memory."""
        return 0 <= header.start_ns + header.clock_ns < _MOST and self.until_ns - header.start_ns < _LONGEST_NS

    @property
    def nodes(self) -> frozenset[str | None]:
        return frozenset(header.node for header in self.headers)

    @property
    def notices(self) -> tuple[Notice, ...]:
        texts = []
        if damaged := self._damaged_bytes:
            texts.append(f"Skipped {counted(damaged, 'damaged byte')}. The samples in them count as missing.")
        if unknown := self._unknown:
            texts.append(f"Skipped {counted(unknown, 'record')} from a newer Fallow.")
        if self.began and not self.ended and not self.is_growing:
            texts.append("The recording stops before the command did.")
        return tuple(Notice("warning", text, source=self._source) for text in texts)

    def span_ns(self) -> tuple[int, int]:
        """The start and end of the watched command, or else of all that was recorded."""
        start_ns = self.began.start_ns if self.began else self.headers[0].start_ns
        return start_ns, max(start_ns, self.ended.end_ns if self.ended else self.until_ns)

    def __iter__(self) -> Iterator[Recording]:
        """Yields the segments. A spool's keep their part name, so one both imported and delivered counts once."""
        spooled = re.search(r"\b[0-9]{13}-([0-9a-f]{8})\.(spool|open)(\.gz)?$", self._source)
        for nth, segment in enumerate(self._segments()):
            yield replace(segment, part=spooled[1] + (f"-{nth}" if nth else "")) if spooled else segment

    def of_program(self) -> Iterator[Member | Frame | Threads]:
        """What `watch` saw of the program itself. No `Recording` has this, so it never reaches a store."""
        return (r for r in self._records(Unframer(Record)) if isinstance(r, Member | Frame | Threads))

    @property
    def is_growing(self) -> bool:
        """Whether `watch` is still writing it. It writes every second, and a shared file system can lag."""
        header = self.headers[-1]
        age_ns = time.time_ns() - header.clock_ns - max(self.until_ns, header.start_ns)
        return bool(self.headers[0].source == "watch" and not self.ended and abs(age_ns) < GROWING_S * NS)

    def _segments(self) -> Iterator[Recording]:
        header, found = None, defaultdict[type, list[Any]](list)
        for record in self._records(Unframer(Record)):
            if isinstance(record, Header):
                if header:
                    yield self._segment(header, found)
                header, found = record, defaultdict(list)
            else:
                found[type(record)].append(record)
        if header:
            yield self._segment(header, found)

    def _note(self, record: Record) -> None:
        self._is_possible &= _is_possible(record)
        match record:
            case Ticks():
                self.until_ns = max(self.until_ns, record.until_ns)
            case Header():
                self.headers.append(record)
            case Holder():
                self.holders[record.key] = record
            case Holding():
                self._holdings[record.gpu_uuid, record.holder, record.start_ns] = record
            case Began():
                self.began = record
            case Ended():
                self.ended = record
            case Phase():
                self.phases.append(record)

    def _records(self, unframer: Unframer[Record]) -> Iterator[Record]:
        inflater = zlib.decompressobj(31) if _is_gzip(self._data, self._offset) else None
        at, unpacked = self._offset, 0
        for chunk in chunks_of(self._data, self._offset, _CHUNK_BYTES):
            plain, sound = _inflate(inflater, chunk) if inflater else (chunk, True)
            yield from unframer.feed(plain)
            unframer.damaged_bytes += 0 if sound else len(self._data) - at
            at, unpacked = at + len(chunk), unpacked + len(plain)
            if unpacked > max(FREE_MIB << 20, MOST_RATIO * (at - self._offset)):
                problem = f"it unpacks to over {MOST_RATIO} times its size, as no recording does."
                raise InputError(f"{self._source}: {problem}")
            if inflater and inflater.eof:
                self.end_offset = at - len(inflater.unused_data)
            if inflater and (inflater.eof or not sound):
                break
        yield from unframer.feed(b"", last=True)

    def _segment(self, header: Header, found: Mapping[type, Sequence[Any]]) -> Recording:
        def ms(time_ns: int) -> int:
            return (time_ns + header.clock_ns + 500_000) // 1_000_000

        first_ns, last_ns = self.span_ns()
        start = ms(max(header.start_ns, first_ns))
        end = ms(min(last_ns, max((ticks.until_ns for ticks in found[Ticks]), default=header.start_ns)))
        holders = (
            (h.key, h.kind, h.start_ns and ms(h.start_ns), h.job_id, h.job_id_raw, h.sluid, h.restart, h.user)
            for h in self.holders.values()
        )
        held = self._holdings.values()
        holdings = ((h.gpu_uuid, h.holder, h.evidence, ms(h.start_ns), ms(h.end_ns or last_ns)) for h in held)
        devices = header.devices
        if header.source == "watch":
            # `watch` samples every visible GPU, but reports only the GPUs that its command used.
            own = {h.gpu_uuid for h in held if h.holder in self.holders and self.holders[h.holder].kind != "unknown"}
            devices = tuple(device for device in devices if device.uuid in own)
        slow = {name: table(name, rows) for name, rows in _slow_rows(found, ms).items()}
        return Recording(
            node=header.node,
            source=header.source,
            devices=devices,
            spans=table("spans", ((device.uuid, start, end) for device in devices if start < end)),
            samples=_samples(header, found[Ticks]),
            unheld="none" if header.source == "monitor" else "unknown",
            slow_interval_ms=header.slow_interval_ms,
            part=None,
            holders=table("holders", holders),
            holdings=table("holdings", holdings),
            **slow,
        )


def _is_possible(value: object) -> bool:
    if isinstance(value, Ticks):
        return abs(value.until_ns) < _MOST and not len(value.times) % 8
    if isinstance(value, Threads) and (len(value.samples) % PACKED.size or value.weight < 1):
        return False
    if isinstance(value, Header) and not (0 < value.interval_ms <= DAY * 1000 and len(value.node) <= _LONGEST_NAME):
        return False
    if isinstance(value, msgspec.Struct | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else astuple(value)
        return all(map(_is_possible, parts))
    return abs(value) < _MOST if isinstance(value, int | float) else True


def _inflate(inflater: Any, chunk: bytes) -> tuple[bytes, bool]:
    """The bytes that decompress before any damage, and whether the chunk was undamaged."""
    spare = inflater.copy()
    try:
        return inflater.decompress(chunk), True
    except zlib.error:
        pieces = []
        with suppress(zlib.error):
            for at in range(0, len(chunk), 64):
                pieces.append(spare.decompress(chunk[at : at + 64]))
        return b"".join(pieces), False


def _slow_rows(found: Mapping[type, Sequence[Any]], ms: Any) -> dict[str, Iterable[tuple[Any, ...]]]:
    return {
        "clients": (
            (c.gpu_uuid, ms(r.time_ns), c.pid, c.memory_mib, c.holder, c.command)
            for r in found[Clients]
            for c in r.clients
        ),
        "health": (
            (gpu, ms(r.time_ns), h.sm_clock_mhz, h.temperature_c, reasons, h.corrected_errors, h.uncorrected_errors)
            for r in found[Checkup]
            for gpu, h in r.health.items()
            for reasons in [None if h.throttled_by is None else ",".join(h.throttled_by)]
        ),
        "host_use": ((r.holder, ms(r.start_ns), ms(r.end_ns), r.cpu_s, r.memory_mib) for r in found[HostUse]),
        "traffic": (
            (ms(r.start_ns), ms(r.end_ns), r.infiniband_tx, r.infiniband_rx, r.ethernet_tx, r.ethernet_rx)
            for r in found[Traffic]
        ),
        "troubles": ((ms(r.time_ns), r.reason, r.card) for r in found[Trouble]),
        "gaps": ((ms(r.start_ns), ms(r.end_ns), r.reason) for r in found[Gap]),
    }


def _samples(header: Header, frames: Sequence[Ticks]) -> pl.DataFrame:
    """The samples, sorted by GPU and then time, without the ticks at which a GPU gave no reading."""
    gpus, width = len(header.devices), len(header.metrics)
    # Ticks of another shape belong to a header that was damaged.
    frames = [ticks for ticks in frames if len(ticks.values) * 2 == len(ticks.times) * gpus * width]
    times = (_numbers([ticks.times for ticks in frames], pl.Int64()) + header.clock_ns + 500_000) // 1_000_000
    values = _numbers([ticks.values for ticks in frames], pl.Float32()).fill_nan(None)
    values = values.set(~values.is_between(0, float(_MOST)).fill_null(True), None)
    names = [name for name in METRICS if name in header.metrics]
    parts = [
        pl.DataFrame(
            {"time": times}
            | {name: values.gather_every(gpus * width, nth * width + header.metrics.index(name)) for name in names}
        ).with_columns(gpu_uuid=pl.lit(device.uuid), interval_ms=header.interval_ms)
        for nth, device in enumerate(header.devices)
    ]
    samples = pl.concat([table("samples"), *parts], how="diagonal_relaxed", rechunk=True)
    return samples.filter(pl.any_horizontal(pl.col(METRICS).is_not_null()))


def _numbers(packed: list[bytes], dtype: pl.DataType) -> pl.Series:
    """Unpacks binary numbers without NumPy, whose import would be a sixth of the writer's cost."""
    data = b"".join(packed)
    count = len(data) // (8 if dtype == pl.Int64 else 4)
    if not count:
        return pl.Series(dtype=dtype)
    return pl.Series([data]).bin.reinterpret(dtype=pl.Array(dtype, count)).explode()
