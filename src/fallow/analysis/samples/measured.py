"""What was measured of some runs, with each row tied to its run."""

from dataclasses import dataclass, replace

import polars as pl

from fallow.analysis.periods.runs import periods_of_runs
from fallow.analysis.samples.job_usage import each_second_once, under_one_name, with_runs
from fallow.config import Thresholds
from fallow.model.jobs.table import TIME
from fallow.model.samples.usage import PERIODS, USAGE

_ONE = {
    "run": pl.lit("one"),
    "record": pl.lit(None, pl.UInt32),
    "allocated_s": pl.lit(None, pl.Float64),
    "run_start": pl.lit(None, TIME),
    "run_end": pl.lit(None, TIME),
    "cluster": pl.lit(None, pl.String),
}
RUN_COLUMNS = tuple(_ONE)


@dataclass(frozen=True)
class Measured:
    """`usage` has rows of USAGE and `periods` of PERIODS, each with `run`, and what the job table has of the run.

    `models` has the model and memory size of every whole GPU seen, whoever held it. `disputed` has the `job_id` and
    `node` of measurements that were not joined to a record, although one has their id and time.
    """

    usage: pl.DataFrame
    periods: pl.DataFrame
    models: pl.DataFrame
    disputed: pl.DataFrame

    @staticmethod
    def matched(
        summaries: pl.DataFrame, periods: pl.DataFrame, jobs: pl.DataFrame, others: pl.DataFrame | None = None
    ) -> "Measured":
        """`others` are the jobs of other clusters, which may own the rows that name no `cluster`."""
        models = summaries.select("gpu_model", "gpu_memory_total_mib", "card_share").unique().filter(card_share=1)
        rows = pl.concat(
            [summaries.filter(holder="job"), periods, pl.DataFrame(schema={"cluster": pl.String})], how="diagonal"
        )
        rows = with_runs(rows, jobs if rows.height else jobs.clear(), others)
        is_period = pl.col("searched_s").is_not_null()
        periods = rows.filter(is_period).select(*PERIODS, *RUN_COLUMNS)
        rows = under_one_name(rows.filter(~is_period))
        disputed = rows.filter("is_disputed").select("job_id", "node").unique().sort("job_id", "node")
        return Measured(
            each_second_once(rows.select(*USAGE, *RUN_COLUMNS)), periods, models.drop("card_share"), disputed
        )

    @staticmethod
    def of_one_run(usage: pl.DataFrame, periods: pl.DataFrame) -> "Measured":
        models = usage.clear().select("gpu_model", "gpu_memory_total_mib")
        disputed = usage.clear().select("job_id", "node")
        return Measured(each_second_once(usage.with_columns(**_ONE)), periods.with_columns(**_ONE), models, disputed)

    def only(self, wanted: pl.Expr) -> "Measured":
        return replace(self, usage=self.usage.filter(wanted), periods=self.periods.filter(wanted))

    def periods_of_runs(self, limits: Thresholds) -> pl.DataFrame:
        keys = ["run", "node", "gpu_uuid"]
        gpus = self.usage.group_by(keys).agg(pl.col("card_share", "gpu_index").drop_nulls().last())
        periods = periods_of_runs(self.periods.join(gpus, on=keys, nulls_equal=True), limits)
        indexes = gpus.select("run", lagging_node="node", lagging_gpu_uuid="gpu_uuid", lagging_gpu_index="gpu_index")
        return periods.join(indexes, on=indexes.columns[:3], how="left", maintain_order="left")
