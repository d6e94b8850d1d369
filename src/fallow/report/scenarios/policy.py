"""The sentences about a change of policy, which the page, the terminal and the note share."""

from collections.abc import Callable

import polars as pl

from fallow.model.units import counted, listed
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.report.render.figures import duration
from fallow.system.text import printable

HEADING = "Changes of policy"
INTRODUCTION = (
    "These would override priorities that the site has chosen, so none of them can be the best change. "
    "To let one win and have it written, run `fallow recommend` with --allow-policy-change."
)
_FACTORS = {
    "fair_share": "fair share",
    "qos": "QOS priority",
    "partition": "partition priority",
    "association": "association priority",
    "size": "the priority of large jobs",
    "recorded": "the site's recorded priorities",
}
_CLASSES = {"qos": "QOS", "partition": "partition"}
_MOST_NAMED = 3
_OLD, _NEW = pl.col("baseline_mean_wait_s"), pl.col("mean_wait_s")
# A change in wait counts only if it is over a tenth of the old wait, and over a minute.
MOVED_CLEARLY = (_NEW - _OLD).abs() > pl.max_horizontal(60, _OLD / 10)
Quote = Callable[[str], str]


def overrides(scenario: ScenarioResult) -> str:
    assert scenario.policy
    found = scenario.policy
    text = f"It can override {listed([_FACTORS[factor] for factor in found.overrides])}"
    if found.points and found.weights:
        weights = listed([f"{weight:,} for {_FACTORS[factor]}" for factor, weight in found.weights.items()])
        text += f": it moves a job by up to {counted(found.points, 'point')}, beside a weight of {weights}"
    return f"{text}."


def overtaken(scenario: ScenarioResult, quote: Quote = printable) -> str:
    """Says which favoured QOS and partitions, and which users, would wait longer."""
    assert scenario.policy
    texts = [
        f"Jobs in {f'{_CLASSES[kind]} {quote(name)}' if name else f'a favoured {_CLASSES[kind]}'} would wait "
        f"{duration(after)} instead of {duration(before)}."
        for kind, name, _, before, after in scenario.policy.overtaken.head(_MOST_NAMED).iter_rows()
    ]
    if scenario.by_user is not None and scenario.by_user.height > 1:
        count, users = _losers(scenario).height, scenario.by_user.height
        texts.append(
            f"{count:,} of {users:,} users would wait clearly longer." if count else "No user waits clearly longer."
        )
    return " ".join([*texts, losers(scenario, quote)]).strip()


def losers(scenario: ScenarioResult, quote: Quote = printable) -> str:
    if scenario.by_user is None or scenario.by_user.height < 2:
        return ""
    rows = _losers(scenario).head(_MOST_NAMED).iter_rows()
    named = [f"{quote(name)} ({duration(before)} to {duration(after)})" for name, _, before, after in rows]
    return f"Users who lose most: {', '.join(named)}." if named else ""


def _losers(scenario: ScenarioResult) -> pl.DataFrame:
    assert scenario.by_user is not None
    return scenario.by_user.filter(MOVED_CLEARLY, _NEW > _OLD)
