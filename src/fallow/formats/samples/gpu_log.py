"""What the readers of GPU logs share: telling the GPUs apart, and turning rows into recordings."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from fallow.formats.samples.series import as_recording
from fallow.formats.text.values import LARGEST, Cells
from fallow.model.jobs.history import History
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.recording import Recording
from fallow.slurm.hostlist import short_name

SAVE_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,uuid,name,utilization.gpu,memory.used,memory.total,power.draw "
    "--format=csv -lms 100"
)
ADVICE = f"Log with: {SAVE_COMMAND}"
_DESCRIPTION = {
    "uuid": pl.String, "bus": pl.String, "index": pl.Int64, "model": pl.String, "node": pl.String,
    "memory_total_mib": pl.Float64,
}  # fmt: skip
# nvidia-smi asks one GPU after another within this time.
_SAME_ROUND_MS = 40
_MOST_GPUS = 16


@dataclass(frozen=True)
class GpuLog:
    """Unless it `is_dated`, its times count from an arbitrary moment."""

    recordings: tuple[Recording, ...]
    is_dated: bool

    @property
    def nodes(self) -> frozenset[str | None]:
        return frozenset(recording.node for recording in self.recordings)

    def __iter__(self) -> Iterator[Recording]:
        return iter(self.recordings)


def as_history(rows: pl.DataFrame, cells: Cells, tool: str, *, is_dated: bool = True, advice: str = ADVICE) -> History:
    """`rows` has one row for each of `cells`, with `time`, some METRICS and what the log says of the GPU."""
    rejected_rows = cells.rejected_rows
    rows = rows.with_columns(pl.lit(None, kind).alias(name) for name, kind in _DESCRIPTION.items() if name not in rows)
    if rows.height and not rows["time"].count():
        raise rejected_rows.error(f"its times, such as {cells.text('time')[0]!r}, cannot be read. {advice}")
    cells.fault(rows["time"].is_null(), "time", "is not a time")
    if "memory_used_mib" in rows:
        is_over = (rows["memory_used_mib"] > rows["memory_total_mib"]).fill_null(False)
        cells.fault(is_over, "memory_used_mib", "is more than the GPU has: the columns may be misnamed")
    for name in (name for name in (*METRICS, "memory_total_mib") if name in rows):
        is_share = name.endswith("_pct")
        cells.fault(
            rows[name] > (100 if is_share else LARGEST - 1), name, "is over 100%" if is_share else "is too large"
        )
    # A GPU without a UUID gets a name that is unique on its node, which import prefixes with the node.
    gpu = pl.coalesce("uuid", "/" + pl.col("bus"), "/" + pl.col("index").cast(pl.String), pl.lit("/0"))
    rows = cells.without_faults(rows).with_columns(gpu_uuid=gpu)
    for part in rows.filter(pl.col("uuid").is_null()).partition_by("node", "gpu_uuid"):
        if problem := _not_one_gpu(part):
            raise rejected_rows.error(f"{problem} {advice}")
    recordings = [
        as_recording(node and short_name(node), tool, _devices(part, tool), part)
        for (node,), part in rows.partition_by("node", as_dict=True).items()
    ]
    is_blank = pl.all_horizontal(pl.col([name for name in METRICS if name in rows]).is_null())
    blanks = rows.group_by("gpu_uuid", maintain_order=True).agg(blank=is_blank.sum(), rows=pl.len())
    for name, blank, count in blanks.filter(pl.col("blank") * 20 > pl.col("rows")).iter_rows():
        rejected_rows.warn(f"GPU {name.removeprefix('/')} has no reading in {blank:,} of its {count:,} rows.")
    notices = rejected_rows.close(rows.height)
    if not any(recording.samples.height for recording in recordings):
        raise rejected_rows.error(f"it has no GPU with two readings at different times. [N/A] is no reading. {advice}")
    return History(recordings=(GpuLog(tuple(recordings), is_dated),), sources=(rejected_rows.source,), notices=notices)


def _not_one_gpu(rows: pl.DataFrame) -> str | None:
    """Why rows without a UUID cannot be taken for one GPU's series, if they cannot."""
    is_numbered = rows["index"].count() or rows["bus"].count()
    differ = any(rows[name].drop_nulls().n_unique() > 1 for name in ("model", "memory_total_mib"))
    if not is_numbered and (differ or _come_in_rounds(rows["time"]) or _take_turns(rows)):
        return "its rows seem to be of several GPUs, but do not say which: it needs `index`."
    if differ or _overlap(rows.unique([name for name in ("time", *METRICS) if name in rows], maintain_order=True)):
        return "it seems to join the logs of several nodes. Give each as a file of its own, or add `uuid`."
    if (rows["time"].diff() == 0).sum() * 3 > rows.height - 1:
        return (
            "many rows have the same GPU and time. Give each node a file of its own. With several readings a second, "
            "the times need fractions of a second."
        )
    return None


def _overlap(rows: pl.DataFrame) -> bool:
    """Whether time goes back and passes again, as in logs that were joined end to end."""
    time = pl.col("time")
    parts = rows.group_by(part=(time.diff() < 0).fill_null(False).cum_sum()).agg(length=time.max() - time.min())
    extent = rows.select(time.max() - time.min()).item()
    return bool(parts.height * 4 <= rows.height and parts["length"].sum() > 1.2 * extent)


def _come_in_rounds(times: pl.Series) -> bool:
    """Whether the rows come in bursts with pauses between them, as the GPUs in each round of sampling do."""
    steps = times.diff().drop_nulls().abs()
    pauses = (steps > 2.5 * (steps.quantile(0.25, "lower") or 0)).arg_true()
    sizes = pauses.diff().fill_null(pauses + 1)
    usual = sizes.mode().max() if len(sizes) else 0
    are_alike = usual in range(2, _MOST_GPUS + 1) and sizes.filter(sizes == usual).sum() >= 0.5 * len(times)
    short = steps.filter(steps < _SAME_ROUND_MS)
    return (are_alike and len(steps) > 2) or (len(short) * 3 > len(steps) and short.sum() * 2 <= steps.sum())


def _take_turns(rows: pl.DataFrame) -> bool:
    """Whether a reading keeps changing, yet returns to the same figure every few rows."""
    # One GPU's busy time does so too when its job stalls regularly, but it does not change in most rows.
    for name, least_share in {"memory_used_mib": 1 / _MOST_GPUS, "busy_pct": 0.75}.items():
        lags = range(1, min(_MOST_GPUS, rows.height // 4) + 1) if name in rows else ()
        changes = [(rows[name] != rows[name].shift(lag)).sum() for lag in lags]
        if changes and changes[0] > least_share * rows.height and min(changes) * 5 < changes[0]:
            return True
    return False


def _devices(rows: pl.DataFrame, probe: str) -> list[Device]:
    metrics = tuple(name for name in METRICS if name in rows.columns and rows[name].count())
    facts = rows.group_by("gpu_uuid", maintain_order=True).agg(
        pl.col("index", "model").drop_nulls().last(), pl.col("memory_total_mib").max().cast(pl.Int64)
    )
    return [Device(uuid, index, model, mib, probe=probe, metrics=metrics) for uuid, index, model, mib in facts.rows()]
