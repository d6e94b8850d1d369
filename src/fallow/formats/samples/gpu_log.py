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
# The driver renews a GPU's readings far less often than this.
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


def as_history(rows: pl.DataFrame, cells: Cells, tool: str, *, is_dated: bool = True) -> History:
    """`rows` has one row for each of `cells`, with `time`, some METRICS and what the log says of the GPU."""
    rejected_rows = cells.rejected_rows
    rows = rows.with_columns(pl.lit(None, kind).alias(name) for name, kind in _DESCRIPTION.items() if name not in rows)
    cells.fault(rows["time"].is_null(), "time", "is not a time")
    for name in (name for name in (*METRICS, "memory_total_mib") if name in rows):
        is_share = name.endswith("_pct")
        cells.fault(
            rows[name] > (100 if is_share else LARGEST - 1), name, "is over 100%" if is_share else "is too large"
        )
    # A GPU without a UUID gets a name that is unique on its node, which import prefixes with the node.
    gpu = pl.coalesce("uuid", "/" + pl.col("bus"), "/" + pl.col("index").cast(pl.String), pl.lit("/0"))
    rows = cells.without_faults(rows).with_columns(gpu_uuid=gpu)
    for part in rows.filter(pl.col("uuid").is_null()).partition_by("node", "gpu_uuid"):
        if _has_several_gpus(part, is_numbered=bool(part["index"].count() or part["bus"].count())):
            problem = "its rows seem to be of several GPUs, but do not say which: it needs `index`, and `uuid` too"
            raise rejected_rows.error(f"{problem} if they are on several nodes. {ADVICE}")
    recordings = [
        as_recording(node and short_name(node), tool, _devices(part, tool), part)
        for (node,), part in rows.partition_by("node", as_dict=True).items()
    ]
    notices = rejected_rows.close(rows.height)
    if not any(recording.samples.height for recording in recordings):
        raise rejected_rows.error(f"it has no GPU with two readings at different times. [N/A] is no reading. {ADVICE}")
    return History(recordings=(GpuLog(tuple(recordings), is_dated),), sources=(rejected_rows.source,), notices=notices)


def _has_several_gpus(rows: pl.DataFrame, *, is_numbered: bool) -> bool:
    """Whether rows that have one name take turns, as the GPUs in each round of sampling do."""
    steps = rows["time"].diff().drop_nulls().abs()
    if rows["model"].drop_nulls().n_unique() > 1 or rows["memory_total_mib"].drop_nulls().n_unique() > 1:
        return True
    if not is_numbered and len(steps):
        pauses = (steps > 2.5 * (steps.quantile(0.25, "lower") or 0)).arg_true()
        sizes = pauses.diff().fill_null(pauses + 1)
        usual = sizes.mode().max() if len(sizes) else 0
        in_rounds = usual in range(2, _MOST_GPUS + 1) and sizes.filter(sizes == usual).sum() >= 0.5 * len(rows)
        if (in_rounds and len(steps) > 2) or (steps < _SAME_ROUND_MS).sum() * 3 > len(steps):
            return True
    # One GPU's memory does not return to the same figure every few rows, as that of GPUs that take turns does.
    memory = rows["memory_used_mib"] if "memory_used_mib" in rows else pl.Series([], dtype=pl.Float64)
    changes = [(memory != memory.shift(lag)).sum() for lag in range(1, min(_MOST_GPUS, len(memory) // 4) + 1)]
    takes_turns = bool(changes) and changes[0] * _MOST_GPUS > len(memory) and min(changes) * 5 < changes[0]
    return (takes_turns and not is_numbered) or (steps == 0).sum() * 3 > len(steps)


def _devices(rows: pl.DataFrame, probe: str) -> list[Device]:
    metrics = tuple(name for name in METRICS if name in rows.columns and rows[name].count())
    facts = rows.group_by("gpu_uuid", maintain_order=True).agg(
        pl.col("index", "model").drop_nulls().last(), pl.col("memory_total_mib").max().cast(pl.Int64)
    )
    return [Device(uuid, index, model, mib, probe=probe, metrics=metrics) for uuid, index, model, mib in facts.rows()]
