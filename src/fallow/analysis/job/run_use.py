"""RUN_USE for every job of a log. The advice is that of `sbatch_advice`, for all runs at once."""

import polars as pl

from fallow.analysis.findings.base import KEPT_WAITING
from fallow.analysis.findings.facts import beside_jobs, fact_batches
from fallow.analysis.findings.host import ROOM, WORTH_SAVING, needed_node_cpus, needed_node_mib
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.job.sbatch_advice import ROUND_S
from fallow.config import Thresholds
from fallow.model.jobs.table import RAN
from fallow.model.samples.run_use import RUN_USE

c = pl.col
_NODES = c("nodes").fill_null(1).clip(lower_bound=1)
_RAN_THROUGH = ((c("state") == "COMPLETED").fill_null(True) | c("timed_out")) & ~c("is_running")


def with_run_use(jobs: pl.DataFrame, measured: SampledRuns, limits: Thresholds) -> pl.DataFrame:
    """`measured` must be matched with the same `jobs`."""
    return beside_jobs(jobs, map(run_use, fact_batches(jobs, measured, None, limits, RAN)))


def run_use(facts: pl.DataFrame) -> pl.DataFrame:
    """Each `record`, with the columns of RUN_USE."""
    is_whole, used_gpus = c("is_whole") & (c("gpus") > 0), c("seen_gpus") - c("unused_gpus")
    is_sampled = c("idle_from_s").is_not_null()
    never_worked = ~is_sampled & (used_gpus == 0)
    columns = {
        **_advice(),
        "used_gpus": pl.when(is_whole).then(used_gpus),
        "used_cpus": c("cpu_cores").ceil(),
        "used_node_mib": c("node_memory_mib"),
        "shows_needs": _RAN_THROUGH | (c("state") == "OUT_OF_MEMORY"),
        "is_sampled": pl.when(is_whole).then(is_sampled),
        **{name: pl.when(is_whole).then(name) for name in ("first_work_s", "pause_at_s", "pause_s")},
        "idle_from_s": pl.when(is_whole).then(pl.when(never_worked).then(0).otherwise("idle_from_s")),
        "idle_for_s": pl.when(is_whole).then(pl.when(never_worked).then("run_s").otherwise("idle_for_s")),
    }
    return facts.select("record", *(columns[name].cast(RUN_USE[name], strict=False).alias(name) for name in RUN_USE))


def _advice() -> dict[str, pl.Expr]:
    def found(*rules: str) -> pl.Expr:
        return pl.any_horizontal(c(f"rule {name}").is_not_null() for name in rules)

    def if_worth_saving(needed: pl.Expr, had: pl.Expr, *conditions: pl.Expr) -> pl.Expr:
        return pl.when(_RAN_THROUGH, needed > 0, needed <= (1 - WORTH_SAVING) * had, *conditions).then(needed)

    wanted_s = ROOM * c("run_s")
    step_s = pl.coalesce(pl.when(wanted_s <= below).then(step) for below, step in ROUND_S)
    has_spare_gpus = _RAN_THROUGH & found("never_used", "unused_gpus")
    is_on_one_node = (_NODES == 1) | (c("unused_gpus") >= c("gpus"))
    kept = pl.when(is_on_one_node).then(c("gpus") - c("unused_gpus")).otherwise(c("used_nodes") * c("most_used_gpus"))
    is_fed = ~found(*KEPT_WAITING, "never_used")
    return {
        "advised_limit_s": if_worth_saving(step_s * (wanted_s / step_s).ceil(), c("time_limit_s"), ~c("timed_out")),
        "advised_nodes": pl.when(has_spare_gpus, c("used_nodes") > 0, c("used_nodes") < _NODES).then("used_nodes"),
        "advised_gpus": pl.coalesce(
            pl.when(has_spare_gpus, kept < c("gpus")).then(kept), pl.when(found("extra_gpus")).then("asked_gpus")
        ),
        "advised_node_cpus": if_worth_saving(needed_node_cpus(c("sure_cores")), (c("cpus") / _NODES).ceil(), is_fed),
        "advised_node_mib": if_worth_saving(
            needed_node_mib(c("node_memory_mib")), (c("mem_mib") / _NODES).ceil(), ~found("starved")
        ),
    }
