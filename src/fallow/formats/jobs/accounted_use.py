"""What sacct itself says of how jobs used their GPUs: Jobstats summaries, and Slurm's gres/gpuutil and gres/gpumem."""

import base64
import zlib

import msgspec
import polars as pl

from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.values import LARGEST, Cells
from fallow.model.input_guards import T, decode_json
from fallow.model.jobs.table import ACCOUNTED_USE, STEP_USE
from fallow.model.notices import MAX_EXAMPLES
from fallow.model.options import ReadOptions
from fallow.model.samples.devices import MIB
from fallow.slurm.scheduling import parse_version

JOBSTATS_CODE = r"JS1:([A-Za-z0-9+/=]{20,})"
_LONGEST_SUMMARY = 1 << 24
_FROM_STEPS = ("gpu_busy_peak_pct", "gpu_memory_sum_mib")
_JOBSTATS = {name: dtype for name, dtype in ACCOUNTED_USE.items() if name not in (*_FROM_STEPS, *STEP_USE)} | {
    "cpu_s": pl.Int64()
}
# Until this version, a task's readings were those of its last GPU alone.
_SUMS_SINCE = (24, 5, 1)
# A task's processes are read one by one, so their busy time on a GPU can add up to a little over 100%.
_MOST_OF_ONE_GPU = 120


class JobstatsNode(msgspec.Struct):
    """One node in a Jobstats summary. Any key may be missing. GPUs are keyed by minor number, and sizes are bytes."""

    total_time: float | None = None
    used_memory: float | None = None
    gpu_total_memory: dict[str, float | None] = {}
    gpu_used_memory: dict[str, float | None] = {}
    gpu_utilization: dict[str, float | None] = {}


class _Summary(msgspec.Struct):
    nodes: dict[str, JobstatsNode] = {}


def decode_jobstats(code: str, kind: type[T]) -> T:
    return decode_json(zlib.decompressobj(31).decompress(base64.b64decode(code), _LONGEST_SUMMARY), kind)


def with_accounted_use(jobs: pl.DataFrame, cells: Cells, options: ReadOptions) -> pl.DataFrame:
    if "steps: step_nodes" in cells:
        # Slurm fills a step's figures in when it ends, and more steps may follow.
        has_ended = pl.col("end").is_not_null()
        jobs = jobs.with_columns(
            pl.when(has_ended).then(cells.table[f"steps: {name}"]).alias(name) for name in STEP_USE
        )
        jobs = jobs.with_columns(pl.col("step_nodes").clip(upper_bound="nodes"))
    if "step_busy" in cells:
        jobs = _with_slurm_peaks(jobs, cells, options.slurm_version)
    if "admin_comment" in cells and (codes := cells.text("admin_comment").str.extract(JOBSTATS_CODE)).count():
        summaries = _read_summaries(codes, cells.table["line"], cells.rejected_rows)
        cpu_s = pl.coalesce("cpu_time_s", summaries["cpu_s"])
        jobs = jobs.hstack(summaries.drop("cpu_s")).with_columns(cpu_time_s=cpu_s)
    return jobs


def _with_slurm_peaks(jobs: pl.DataFrame, cells: Cells, version: str | None) -> pl.DataFrame:
    """Adds Slurm's GPU peaks, unless all are 0: without NVML, and on MIG, Slurm writes 0 for unmeasured values."""
    busy, memory, batch = (pl.lit(cells.table[name]) for name in ("step_busy", "step_memory", "step_batch_busy"))
    if not jobs.select(((busy > 0) | (memory > 0)).any()).item():
        text = "Every gres/gpuutil and gres/gpumem is 0, so Slurm seems not to measure them. They were left out."
        cells.rejected_rows.note(text)
        return jobs
    devices = pl.sum_horizontal("gpus", "shards", "mig_slices")
    # Every task may report all of the job's GPUs, and a job has no more tasks than CPUs.
    is_impossible = (busy > 100 * devices * pl.col("cpus").fill_null(1024)) | (memory >= LARGEST)
    is_impossible |= (batch > _MOST_OF_ONE_GPU * devices).fill_null(False)
    if version:
        adds_gpus = pl.lit((*parse_version(version), 99) >= _SUMS_SINCE)
    else:
        # A batch step is one task, so only a sum of several GPUs gives it more than one GPU can.
        sums = (batch > _MOST_OF_ONE_GPU) & ~is_impossible
        adds_gpus = (pl.col("start") >= pl.col("start").filter(sums).min()).fill_null(False)
    is_partial = (pl.col("gpus") > pl.col("nodes").fill_null(1)) & ~adds_gpus
    left_out = {
        "Slurm's GPU readings of {} are impossible, and were left out.": is_impossible,
        "Slurm's GPU readings of {} with several GPUs on a node were left out: before 24.05.1 they cover only one. "
        + ("" if version else "If a later Slurm wrote the log, give --slurm-version."): is_partial,
    }
    kept = devices > 0
    for text, is_wrong in left_out.items():
        if count := jobs.select((kept & is_wrong & busy.is_not_null()).sum()).item():
            cells.rejected_rows.tally("note", text.strip(), count, "job")
        kept &= ~is_wrong.fill_null(False)
    gpus = pl.when(pl.col("gpus") > 0).then("gpus").when(pl.col("shards") > 0).then(1)
    return jobs.with_columns(
        gpu_busy_peak_pct=pl.when(kept).then((busy / gpus).clip(0, 100).round(1)),
        gpu_memory_sum_mib=pl.when(kept).then(memory).round().cast(pl.Int64, strict=False),
    )


def _read_summaries(codes: pl.Series, lines: pl.Series, rejected_rows: RejectedRows) -> pl.DataFrame:
    rows, damaged = [], []
    for line, code in zip(lines, codes, strict=True):
        try:
            rows.append(_figures(code) if code else {})
        except (ValueError, OverflowError, zlib.error):
            rows.append({})
            damaged.append(f"{rejected_rows.place} {line}")
    if damaged:
        advice = "Fixed-width output cuts them short: save the log with sacct -P."
        text = f"Jobstats' summary could not be read for {{}}. {advice}"
        rejected_rows.tally("warning", text, len(damaged), "job", *damaged[:MAX_EXAMPLES])
    return pl.DataFrame({name: pl.Series([row.get(name) for row in rows], dtype=t) for name, t in _JOBSTATS.items()})


def _figures(code: str) -> dict[str, float | None]:
    nodes = decode_jobstats(code, _Summary).nodes.values()

    def known(values: list[float | None], below: float) -> list[float]:
        return [value for value in values if value is not None and 0 <= value <= below]

    def largest_mib(values: list[float | None]) -> int | None:
        sizes = known(values, LARGEST * MIB)
        return round(max(sizes) / MIB) if sizes else None

    busy = known([value for node in nodes for value in node.gpu_utilization.values()], 100)
    cpu_s = known([node.total_time for node in nodes], 2**53)
    return {
        "gpu_busy_pct": round(sum(busy) / len(busy), 2) if busy else None,
        "measured_gpus": len(busy) or None,
        "unused_gpus": sum(value < 0.5 for value in busy) if busy else None,
        "gpu_memory_peak_mib": largest_mib([value for node in nodes for value in node.gpu_used_memory.values()]),
        "gpu_memory_total_mib": largest_mib([value for node in nodes for value in node.gpu_total_memory.values()]),
        "host_memory_peak_mib": largest_mib([node.used_memory for node in nodes]),
        "cpu_s": round(sum(cpu_s)) if cpu_s and len(cpu_s) == len(nodes) else None,
    }
