"""How the ways of predicting run times compare, on the later part of the log."""

import polars as pl

from fallow.recommend.evaluation.outcome import Outcome, change_pct
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.head_start import HeadStart
from fallow.replay.prediction import PREDICTORS
from fallow.replay.slurm.submit import SubmitRule


def compare_predictors(runner: TrialRunner, change: ChangeSet, before: Outcome, repeats: int) -> pl.DataFrame:
    """Each predictor's accuracy, and the gain of `change` with it. `exact`, the true run time, is only a ceiling."""
    names = (*PREDICTORS, "exact")
    trials = {name: Trial(change.plus(HeadStart(change.head_start_s, name))).repeated(repeats) for name in names}
    runner.run("Comparing predictors", *trials.values())
    jobs = runner.today.counting_from(runner.baseline.split).jobs.filter("counted")
    run_s = pl.col("run_s").clip(lower_bound=1)
    rows = []
    for name, repeated in trials.items():
        expected_s, after = SubmitRule(name).expected_s(), runner.mean(repeated)
        accuracy = jobs.select(
            # A job that timed out has no known length.
            typical_error_factor=(expected_s / run_s).log().abs().filter(run_s < pl.col("limit_s")).mean().exp(),
            too_short_pct=100 * (expected_s < run_s).mean(),
        )
        old, new = before.stats, after and after.stats
        gains = {
            "mean_wait_change_pct": new and change_pct(old.mean_wait_s, new.mean_wait_s),
            "slowdown_change_pct": new and change_pct(old.mean_bounded_slowdown, new.mean_bounded_slowdown),
        }
        rows.append({"predictor": name, **accuracy.row(0, named=True), **gains})
    return pl.DataFrame(rows)
