"""A stretch of one node's measurements, from any source, before it is summarised. Times are Unix milliseconds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import polars as pl

from fallow.model.samples.devices import METRICS, Device

# The sources of samples, best first.
SOURCES = ("monitor", "watch", "prometheus", "nvidia-smi", "dcgmi")
# A part that does not come from a spool is named by this many digits of its content's hash.
HASHED_PART_DIGITS = 12
NETWORK = ("infiniband_tx", "infiniband_rx", "ethernet_tx", "ethernet_rx")
_TEXT, _WHOLE, _REAL = pl.String(), pl.Int64(), pl.Float64()
_SPAN = {"start": _WHOLE, "end": _WHOLE}
SCHEMAS: dict[str, dict[str, pl.DataType]] = {
    "spans": {"gpu_uuid": _TEXT, **_SPAN},
    "samples": {"gpu_uuid": _TEXT, "time": _WHOLE, "interval_ms": _WHOLE, **dict.fromkeys(METRICS, pl.Float32())},
    "holders": {
        "key": _TEXT,
        "holder": _TEXT,
        "job_start": _WHOLE,
        "job_id": _TEXT,
        "job_id_raw": _TEXT,
        "sluid": _TEXT,
        "restart": _WHOLE,
        "user": _TEXT,
    },
    "holdings": {"gpu_uuid": _TEXT, "key": _TEXT, "attributed_by": _TEXT, **_SPAN},
    "clients": {"gpu_uuid": _TEXT, "time": _WHOLE, "pid": _WHOLE, "memory_mib": _WHOLE, "key": _TEXT, "command": _TEXT},
    "health": {
        "gpu_uuid": _TEXT,
        "time": _WHOLE,
        "sm_clock_mhz": _WHOLE,
        "temperature_c": _WHOLE,
        "throttled_by": _TEXT,
        "corrected_errors": _WHOLE,
        "uncorrected_errors": _WHOLE,
    },
    "host_use": {"key": _TEXT, **_SPAN, "cpu_s": _REAL, "memory_mib": _REAL},
    "traffic": {**_SPAN, **dict.fromkeys(NETWORK, _WHOLE)},
    "troubles": {"time": _WHOLE, "reason": _TEXT, "gpu": _WHOLE},
    "gaps": {**_SPAN, "reason": _TEXT},
}


def table(name: str, rows: Iterable[tuple[Any, ...]] = ()) -> pl.DataFrame:
    return pl.DataFrame(list(rows), SCHEMAS[name], orient="row")


@dataclass(frozen=True)
class Recording:
    """One node's measurements. `spans` are the times covered on each GPU, and a sample's `time` ends its interval.

    `unheld` is the holder of a GPU with no holding: "none" if the source would have seen a holder, else "unknown".
    `part` is the recording's name in a store, if the source gives it one.
    """

    node: str | None
    source: str
    devices: tuple[Device, ...]
    spans: pl.DataFrame
    samples: pl.DataFrame
    unheld: Literal["none", "unknown"] = "unknown"
    slow_interval_ms: int = 0
    part: str | None = None
    holders: pl.DataFrame = field(default_factory=partial(table, "holders"))
    holdings: pl.DataFrame = field(default_factory=partial(table, "holdings"))
    clients: pl.DataFrame = field(default_factory=partial(table, "clients"))
    health: pl.DataFrame = field(default_factory=partial(table, "health"))
    host_use: pl.DataFrame = field(default_factory=partial(table, "host_use"))
    traffic: pl.DataFrame = field(default_factory=partial(table, "traffic"))
    troubles: pl.DataFrame = field(default_factory=partial(table, "troubles"))
    gaps: pl.DataFrame = field(default_factory=partial(table, "gaps"))


class SampleSource(Protocol):
    """Yields recordings on demand. It can be iterated more than once, and sent to another machine."""

    @property
    def nodes(self) -> frozenset[str | None]:
        """The source's nodes. Sources whose samples may overlap have a name in common here."""

    def __iter__(self) -> Iterator[Recording]: ...
