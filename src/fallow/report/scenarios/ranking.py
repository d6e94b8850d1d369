"""A recommendation on the terminal."""

from dataclasses import fields

import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.jobs.waits import WaitStats
from fallow.model.units import counted
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.caveats import divergence_text
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.recommendation import Recommendation
from fallow.report.render.figures import UNKNOWN, change, duration, number, percent
from fallow.report.render.output import as_record, flattened, frame_table
from fallow.report.render.terminal import answer_lines, banner_lines, wrapped
from fallow.report.scenarios import advice, plan, policy, sharing

_NESTED = (
    "change",
    "mean_wait_change_range_pct",
    "by_user",
    "by_size",
    "equivalent",
    "headroom",
    "sharing",
    "policy",
    "job_changes",
    "variants",
)
_FROM_NESTED = (
    "lowest_change_pct",
    "highest_change_pct",
    "equivalent_extra",
    "headroom_load_pct",
    "more_work_pct",
    "freed_hours",
    "gained_hours",
    "lost_hours",
)


def ranking(result: Recommendation) -> str:
    comparison, resource = result.comparison, result.resource
    parts = banner_lines(result.traits)
    if steps := plan.told(result.plan, comparison, resource):
        parts.append(plan.plan_lines(steps))
    parts.append(answer_lines(advice.best_change(comparison, resource)))
    if best := comparison.winner:
        parts.append(wrapped(advice.equivalents(best, comparison.baseline, resource), "  ") + "\n")
        losers = policy.overtaken(best) if best.policy else policy.losers(best)
        parts.append(wrapped(f"{advice.who_loses(best, resource)} {losers}", "  ") + "\n")
    if comparison.fit and comparison.fit.divergence and comparison.reason != "poor_fit":
        parts.append(
            wrapped(f"The replay's fit is {comparison.fit.grade}. {divergence_text(comparison.fit)}", "  ") + "\n"
        )
    if remedies := advice.further_remedies(comparison):
        parts.append("".join(wrapped(remedy, "  ") + "\n" for remedy in remedies))
    if told := sharing.told(comparison):
        parts += [answer_lines(told.answer), *(wrapped(text, "  ") + "\n" for text in told.details)]
    if comparison.scenarios:
        parts.append(_scenarios(result))
    if comparison.policy_changes:
        parts.append(_policy_changes(result))
    if comparison.predictors is not None:
        parts.append(_predictors(comparison.predictors))
    if result.missing:
        parts.append(_missing(result))
    return "\n".join(parts) + "\n"


def _missing(result: Recommendation) -> str:
    """Says how to supply the missing settings. The commands are not wrapped, so that they can be pasted."""
    commands = "".join(f"    {found.command}\n" for found in result.missing)
    again = f"Then run this again as before, and add {' '.join(found.option for found in result.missing)}"
    return f"{wrapped(advice.withheld(result))}\n\n{commands}\n{wrapped(again)}\n"


def _policy_changes(result: Recommendation) -> str:
    comparison = result.comparison
    parts = [wrapped(f"{policy.HEADING}  [{comparison.baseline.basis}]"), wrapped(policy.INTRODUCTION, "  ")]
    for scenario in comparison.policy_changes:
        text = f"{advice.policy_gain(scenario, comparison, result.resource)} {policy.overrides(scenario)}"
        parts.append("\n" + wrapped(f"{text} {policy.overtaken(scenario)}", "  - ", "    "))
    return "\n".join(parts) + "\n"


def _scenarios(result: Recommendation) -> str:
    comparison, noun = result.comparison, RESOURCE_NOUNS[result.resource]
    rows, names = [], []
    for nth, scenario in enumerate((comparison.baseline, *comparison.scenarios, *comparison.textbook)):
        same, room = scenario.equivalent, scenario.headroom
        is_reference = nth == 0 or nth > len(comparison.scenarios)
        mark = "now" if nth == 0 else "ref" if is_reference else str(nth)
        rows.append(
            {
                "mean wait": duration(scenario.stats.mean_wait_s),
                "change": "" if is_reference else change(scenario.mean_wait_change_pct),
                "range": advice.interval(scenario) if scenario.mean_wait_change_range_pct else "",
                "p99 wait": duration(scenario.stats.p99_wait_s),
                "slowdown": number(scenario.stats.mean_bounded_slowdown),
                "use": percent(scenario.used_pct),
                "worth": f"{'>' * same.at_least}+{advice.extra_amount(same)}" if same else "",
                "headroom": f"{'>' * room.at_least}{change(room.load_pct)}" if room else "",
            }
        )
        is_named = scenario.change and not scenario.sharing
        name = scenario.name if is_named else advice.label(scenario, comparison, result.resource)
        name += " (assumed)" * (scenario.basis != comparison.baseline.basis)
        verdict = _verdict(scenario, is_best=scenario is comparison.winner)
        names.append(wrapped(f"{mark:>3}  {name}{f'  [{verdict}]' if verdict else ''}", hanging="     "))
    jobs, since = counted(comparison.baseline.stats.jobs, "job"), comparison.since
    heading = (
        "Ranked by mean wait and slowdown on the earlier half of the jobs. The figures are for the later half: "
        f"the {jobs} from {since:%Y-%m-%d} on  [{comparison.baseline.basis}]"
    )
    legend = f"p99 is the 99th percentile. A change is worth the extra {noun}s that would gain as much."
    table = pl.DataFrame(rows)
    header, *lines = frame_table(table, right=tuple(table.columns))
    body = "".join(f"{name}\n     {line}" for name, line in zip(names, lines, strict=True))
    return f"{wrapped(heading)}\n{wrapped(legend)}\n\n     {header}{body}"


def _verdict(scenario: ScenarioResult, *, is_best: bool) -> str:
    if scenario.refused:
        return f"refused: {advice.harm(scenario)}"
    return "best" if is_best else "no clear gain" if scenario.change and not scenario.beats_noise else ""


def _predictors(predictors: pl.DataFrame) -> str:
    rows = [
        {
            "run time by": "true value (ceiling)" if row["predictor"] == "exact" else row["predictor"],
            "typically off by": f"{row['typical_error_factor']:,.1f}×" if row["typical_error_factor"] else UNKNOWN,
            "too short": percent(row["too_short_pct"]),
            "mean wait": change(row["mean_wait_change_pct"]),
            "slowdown": change(row["slowdown_change_pct"]),
        }
        for row in predictors.iter_rows(named=True)
    ]
    table = pl.DataFrame(rows)
    heading = "The first change that uses run times, under each way of knowing them. Small differences are chance."
    return f"{wrapped(heading)}\n\n{''.join(frame_table(table, right=tuple(table.columns[1:])))}"


def scenario_table(comparison: Comparison | None) -> pl.DataFrame:
    """The baseline, the scenarios and the changes of policy. The columns are the same if nothing was replayed."""
    return scenario_rows([comparison.baseline, *comparison.scenarios, *comparison.policy_changes] if comparison else [])


def scenario_rows(scenarios: list[ScenarioResult]) -> pl.DataFrame:
    rows = []
    for scenario in scenarios:
        jobs = scenario.job_changes or JobChanges()
        added = (
            *(scenario.mean_wait_change_range_pct or (None, None)),
            scenario.equivalent and scenario.equivalent.extra,
            scenario.headroom and scenario.headroom.load_pct,
            scenario.headroom and scenario.headroom.more_work_pct,
            *(jobs.freed_hours, jobs.gained_hours, jobs.lost_hours),
        )
        rows.append(as_record(scenario, without=_NESTED) | dict(zip(_FROM_NESTED, added, strict=True)))
    if rows:
        return flattened(rows)
    parts = {"stats": [field.name for field in fields(WaitStats)], "notices": ["warnings", "notes"]}
    plain = [field.name for field in fields(ScenarioResult) if field.name not in _NESTED]
    own = [column for name in plain for column in parts.get(name, [name])]
    return pl.DataFrame(schema=[*own, *_FROM_NESTED])
