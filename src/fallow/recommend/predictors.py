"""How the ways of predicting run times compare, on the later part of the log."""

from dataclasses import replace

import polars as pl

from fallow.recommend.changes import Change
from fallow.recommend.lab import Lab
from fallow.recommend.outcome import Outcome, change_pct
from fallow.recommend.trials import Trial
from fallow.replay.prediction import PREDICTORS
from fallow.replay.slurm.submit import SubmitRule


def compare_predictors(lab: Lab, change: Change, before: Outcome, repeats: int) -> pl.DataFrame:
    """Each one's accuracy, and the gain of `change` with it. `exact` is the true run time: a ceiling, not a choice."""
    trials = {name: Trial(replace(change, predictor=name)).repeated(repeats) for name in (*PREDICTORS, "exact")}
    lab.run((trial for repeated in trials.values() for trial in repeated), "Comparing predictors")
    jobs = lab.world.counting_from(lab.baseline.split).jobs.filter("counted")
    run_s = pl.col("run_s").clip(lower_bound=1)
    rows = []
    for name, repeated in trials.items():
        expected_s, after = SubmitRule(name).expected_s(), lab.mean(repeated)
        accuracy = jobs.select(
            # A job that timed out has no known length.
            typical_error_factor=(expected_s / run_s).log().abs().filter(run_s < pl.col("limit_s")).mean().exp(),
            too_short_pct=100 * (expected_s < run_s).mean(),
        )
        gains = {
            f"{label}_change_pct": change_pct(getattr(before.stats, figure), getattr(after.stats, figure))
            if after
            else None
            for label, figure in (("mean_wait", "mean_wait_s"), ("slowdown", "mean_bounded_slowdown"))
        }
        rows.append({"predictor": name, **accuracy.row(0, named=True), **gains})
    return pl.DataFrame(rows)
