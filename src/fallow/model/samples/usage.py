"""The store's tables of measurements, and how rows of use add up. docs/formats.md describes the columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from fallow.model.jobs.table import TIME, shaped
from fallow.model.samples.devices import COUNTER_METRICS, METRICS
from fallow.model.samples.recording import NETWORK

_TEXT, _WHOLE, _REAL, _SMALL = pl.String(), pl.Int64(), pl.Float64(), pl.Float32()
_ORIGIN = {"node": _TEXT, "source": _TEXT}
_HOLDER = {"holder": _TEXT, "job_id": _TEXT, "job_id_raw": _TEXT, "user": _TEXT}
_SPAN = {"start": TIME, "end": TIME}
_FACTS = {
    "gpu_index": _WHOLE,
    "gpu_model": _TEXT,
    "gpu_memory_total_mib": _WHOLE,
    "card_share": _REAL,
    "probe": _TEXT,
    "sluid": _TEXT,
    "restart": _WHOLE,
    "job_start": TIME,
    "attributed_by": _TEXT,
}
_SUMS = (
    *("held_s", "gpu_s", "shared_s", "measured_s", "sm_measured_s", "idle_s", "throttled_s", "energy_j", "readings"),
    *("idle_energy_j", "few_sms_s", "few_sms_work_s", "host_measured_s", "cpu_s"),
    *(f"{name}_mib" for name in NETWORK),
)
_MEANS = (*METRICS, "sm_clock_mhz")
_PEAKS = ("memory_peak_mib", "temperature_peak_c", "corrected_errors", "uncorrected_errors", "host_memory_peak_mib")

USAGE = pl.Schema(
    {
        **_ORIGIN,
        "gpu_uuid": _TEXT,
        **_HOLDER,
        **_SPAN,
        **_FACTS,
        **dict.fromkeys(_SUMS, _REAL),
        **dict.fromkeys(_MEANS, _SMALL),
        **dict.fromkeys(_PEAKS, _WHOLE),
        "throttled_by": _TEXT,
        "first_active": TIME,
        "last_active": TIME,
        "pause_start": TIME,
        "pause_end": TIME,
    }
)
_READING = {"time": TIME, "interval_ms": _WHOLE}
_HOLDERS = {"job_ids_raw": _TEXT, "holders": _WHOLE}
SAMPLES = pl.Schema({**_ORIGIN, "gpu_uuid": _TEXT, **_READING, **_HOLDERS, **dict.fromkeys(METRICS, _SMALL)})
_HOST_USE = dict.fromkeys(("cpu_cores", "host_memory_mib", *(f"{name}_mib_s" for name in NETWORK)), _SMALL)
HOST_SAMPLES = pl.Schema({**_ORIGIN, "job_id": _TEXT, "job_id_raw": _TEXT, **_READING, **_HOST_USE})
PROCESSES = pl.Schema(
    {**_ORIGIN, "gpu_uuid": _TEXT, **_HOLDER, "pid": _WHOLE, "command": _TEXT, **_SPAN, "memory_peak_mib": _WHOLE}
)
GAPS = pl.Schema({**_ORIGIN, "gpu_uuid": _TEXT, **_SPAN, "reason": _TEXT})
_JOB = {**_HOLDER, **{name: _FACTS[name] for name in ("sluid", "restart", "job_start")}}
JOB_NAMES = tuple(_JOB)
PERIODS = pl.Schema(
    {
        **_ORIGIN,
        "gpu_uuid": _TEXT,
        **_JOB,
        **_SPAN,
        "search_version": _WHOLE,
        "interval_ms": _WHOLE,
        "searched_s": _REAL,
        "series": _TEXT,
        **dict.fromkeys(("period_s", "periodic_s", "confidence_pct", "stall_pct", "lost_s"), _REAL),
        **dict.fromkeys(("in_stall_pct", "between_stalls_pct"), _REAL),
        "in_step": pl.Boolean(),
        "transfer": _TEXT,
        **dict.fromkeys(("transfer_mib_s", "transfer_pct"), _REAL),
    }
)
# The series that are plotted from samples, and searched for periods.
SERIES = {
    "sm": pl.col("sm_active_pct"),
    "busy": pl.col("busy_pct"),
    "memory": pl.col("memory_used_mib"),
    "pcie": pl.col("pcie_tx_mib_s") + pl.col("pcie_rx_mib_s"),
    "nvlink": pl.col("nvlink_tx_mib_s") + pl.col("nvlink_rx_mib_s"),
    "power": pl.col("power_w"),
}
# Busy time counts as "few SMs" in a minute in which under this percentage of the SMs were active while busy.
FEW_SMS_PCT = 10
# The id by which a node knows a job.
OWN_ID = pl.coalesce("job_id_raw", "job_id", "sluid")
# Periods that differ by less than this factor count as one period that drifts.
SAME_PERIOD = 1.25
# The key that groups one holder's rows on one GPU, or its host rows, where `gpu_uuid` is null.
_SAME_HOLDING = ("node", "source", "gpu_uuid", "holder", "job_id_raw", "job_start")
SAME_HOLDING = (
    *map(pl.col, _SAME_HOLDING),
    pl.when(pl.col("job_id_raw").is_null()).then(pl.coalesce("job_id", "user")),
)


@dataclass(frozen=True)
class Digest:
    """What a store keeps of a recording."""

    samples: pl.DataFrame
    host_samples: pl.DataFrame
    timeline: pl.DataFrame
    processes: pl.DataFrame
    gaps: pl.DataFrame


def merged(rows: pl.DataFrame, keys: Sequence[pl.Expr | str], keep: Sequence[str] = ()) -> pl.DataFrame:
    """One USAGE row for each group of `keys`. Times are summed, and means are weighted by the time measured.
    Descriptive columns, and those in `keep`, take their latest value."""
    named = [(pl.col(key) if isinstance(key, str) else key).alias(f"key {nth}") for nth, key in enumerate(keys)]
    sums = {name: total(pl.col(name)) for name in _SUMS}
    # A sample counts wholly in the stretch that holds its midpoint, so these sums can slightly exceed the time held.
    sums |= {name: sums[name].clip(upper_bound=sums["held_s"]) for name in ("measured_s", "sm_measured_s", "idle_s")}
    groups = _with_pauses(rows.sort("start").with_columns(named), len(named)).group_by(
        (f"key {nth}" for nth in range(len(named))), maintain_order=True
    )
    longest = (pl.col("pause_end") - pl.col("pause_start")).arg_max()
    result = groups.agg(
        pl.col("pause_start", "pause_end").get(longest),
        pl.col(*_ORIGIN, "gpu_uuid", *_HOLDER, *_FACTS, *keep).drop_nulls().last(),
        pl.col("start", "first_active").min(),
        pl.col("end", "last_active", *_PEAKS).max(),
        throttled_by=all_reasons(pl.col("throttled_by")),
        **sums,
        **{name: weighted_mean(pl.col(name), _weight(name)) for name in _MEANS},
    )
    return shaped(result, pl.Schema({**USAGE, **{name: rows.schema[name] for name in keep}}))


def _with_pauses(rows: pl.DataFrame, keys: int) -> pl.DataFrame:
    """Sets each row's pause to the longer of its own longest pause and the gap since the group's last activity."""
    since = pl.col("last_active").forward_fill().shift().over(f"key {nth}" for nth in range(keys))
    own = (pl.col("pause_end") - pl.col("pause_start")).fill_null(pl.duration(seconds=0))
    is_longer = pl.col("first_active") - pl.col("since") > own
    return rows.with_columns(since=since).with_columns(
        pause_start=pl.when(is_longer).then("since").otherwise("pause_start"),
        pause_end=pl.when(is_longer).then("first_active").otherwise("pause_end"),
    )


def with_few_sms(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds `few_sms_s` and `few_sms_work_s`. Each row is classed as a whole, so rows must be short."""
    busy, active = pl.col("busy_pct").cast(pl.Float64), pl.col("sm_active_pct").cast(pl.Float64)
    seconds = (100 * active < FEW_SMS_PCT * busy) * pl.col("measured_s") / 100
    return rows.with_columns(few_sms_s=(seconds * busy).round(3), few_sms_work_s=(seconds * active).round(3))


def total(values: pl.Expr) -> pl.Expr:
    """The sum, or null (not 0) if every value is null."""
    return pl.when(values.count() > 0).then(values.sum())


def weighted_mean(values: pl.Expr, weights: pl.Expr) -> pl.Expr:
    known = weights.filter(values.is_not_null()).sum()
    return pl.when(known > 0).then((values.cast(pl.Float64) * weights).sum() / known)


def all_reasons(lists: pl.Expr) -> pl.Expr:
    """Merges comma-separated lists of names into one sorted list without repeats."""
    return lists.str.join(",").str.extract_all(r"\w+").list.unique().list.sort().list.join(",").replace("", None)


def _weight(name: str) -> pl.Expr:
    """The seconds that weigh a metric's mean. Counters share theirs. The time held is the fallback for all."""
    weight = pl.when(pl.col("measured_s") > 0).then("measured_s").otherwise("held_s")
    of_counters = pl.when(pl.col("sm_measured_s") > 0).then("sm_measured_s").otherwise(weight)
    return of_counters if name in COUNTER_METRICS else weight
