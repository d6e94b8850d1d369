"""What the log itself says of each type of GPU, and how well the replay matches that."""

from collections.abc import Iterator, Mapping

import polars as pl

from fallow.analysis.cluster.demand import measure_trend
from fallow.capacity.gpu_types import GpuType
from fallow.capacity.options import CapacityOptions
from fallow.capacity.result import TypeAdvice
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.model.units import format_duration
from fallow.replay.calibration.fit import grade_of_mean
from fallow.replay.result import Replay

# At 2% more work than the GPUs can do, the mean wait is about this share of the log's length.
_LONGEST_TARGET = 0.01


def recorded_types(types: Mapping[str, GpuType], scope: Scope, whole: Replay) -> Iterator[TypeAdvice]:
    recorded = whole.recorded("gpu_pool", "counted").filter("counted").drop_nulls("wait_s")
    replayed = whole.jobs.filter("counted")
    for name, kind in types.items():
        old, new = (
            runs.filter(gpu_pool=name).select(pl.mean("wait_s"), pl.len()).row(0) for runs in (recorded, replayed)
        )
        yield TypeAdvice(
            *(name, kind.gpus, kind.node_gpus, kind.use.duty_pct if kind.use else None, old[0]),
            replayed_mean_wait_s=new[0],
            grade=grade_of_mean(old[0], new[0], min(old[1], new[1])),
            trend=measure_trend(scope.jobs.filter(gpu_pool=name).with_columns(size=scope.size), scope.covers),
            like=kind.like,
            speedup=kind.speedup,
            memory_mib=kind.memory_mib,
        )


def limits_of_the_log(types: Mapping[str, GpuType], scope: Scope, options: CapacityOptions) -> Iterator[Notice]:
    length_s = sum(end - begin for begin, end in scope.covers)
    if options.target_wait_s > _LONGEST_TARGET * length_s / options.load_after(options.years):
        text = f"A log of {format_duration(length_s)} is short for so long a target: a queue could still be growing"
        yield Notice("warning", f"{text} at its end, so more GPUs may be needed. Give a longer log.")
    if scope.cluster and scope.cluster.has_mig:
        yield Notice("warning", "Some GPUs are cut into MIG slices. The advice adds whole GPUs only, and no slices.")
    for kind in types.values():
        successor = types[kind.successor] if kind.successor is not None else None
        if successor and (successor.memory_mib or 0) < (kind.memory_mib or float("inf")) and kind.measured_pct < 100:
            text = "A retired type's jobs are assumed to fit its successor's memory, unless they were measured."
            yield Notice("warning", text)
