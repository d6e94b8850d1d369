"""What the jobs of a workload used, and the requests that the advice on their earlier runs had named by then."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fallow.model.samples.run_use import ADVISED, RUN_USE
from fallow.replay.prediction import KEYS, features, last_runs

c = pl.col
# Runs of one series have the same user, name and request.
_SERIES = (*KEYS, "nodes", "cpus", "mem_mib")
FEWEST_RUNS, MOST_RUNS = 2, 5


@dataclass(frozen=True)
class RunUse:
    """`runs` has the columns of RUN_USE for each `job` that ran, and its `measured_run_s`."""

    runs: pl.DataFrame

    @staticmethod
    def of(jobs: pl.DataFrame) -> "RunUse":
        sizes = c("nodes", "cpus", "mem_mib", "gpus").fill_null(0)
        return RunUse(features(jobs).hstack(jobs.select("job", sizes, *RUN_USE, measured_run_s="run_s")))

    def share_of_gpu_hours(self, which: pl.Expr) -> float:
        held = c("gpus") * c("measured_run_s")
        return float(self.runs.select((held.filter(which).sum() / held.sum()).fill_nan(0)).item())

    @property
    def measured_pct(self) -> float:
        return 100 * self.share_of_gpu_hours(c("is_sampled").is_not_null())

    @property
    def sees_pauses(self) -> bool:
        """Whether most of what was measured has samples. A summary of a run hides its pauses."""
        return 200 * self.share_of_gpu_hours(c("is_sampled")) > self.measured_pct

    @cached_property
    def requests(self) -> pl.DataFrame:
        """For each `job`, the most that was ADVISED on the last runs of its series that ended before it was submitted.

        Null if there are too few such runs, or if one of them was advised no less.
        """
        asked = self.runs.with_columns(moment=c("submitted").fill_null(0) - 1)
        rows = last_runs(self.runs, asked, _SERIES, c("shows_needs"), MOST_RUNS)
        most = {
            name: np.append(self.runs[name].cast(pl.Float64).to_numpy(), -np.inf)[rows].max(axis=0) for name in ADVISED
        }
        known = {name: np.where(rows[FEWEST_RUNS - 1] >= 0, amounts, np.nan) for name, amounts in most.items()}
        return pl.DataFrame(known).fill_nan(None).cast(pl.Int64).with_columns(self.runs["job"])
