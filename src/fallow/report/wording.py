"""The sentences and labels that the page and the terminal share."""

from dataclasses import dataclass

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.units import counted, format_duration
from fallow.recommend.scenarios import Scenario
from fallow.recommend.study import Study
from fallow.recommend.verdict import MAX_TAIL_RISE_PCT, MIN_GAIN_PCT, MIN_JOBS, Comparison, is_harmless, is_steady
from fallow.replay.fit import Fit
from fallow.replay.policies import Policy

UNKNOWN = "–"
BANNERS = {
    "generated": "This data is generated. No real cluster, job or person is behind any figure here.",
    "simulated_waits": "This log's start times and waits were made by a simulator. They are not measured.",
}
_BACKFILLS = {
    "none": ("First come, first served", "start jobs strictly in turn"),
    "easy": ("EASY backfill", "let jobs pass the first in the queue when that does not delay it"),
    "conservative": ("Conservative backfill", "let jobs pass others only when that delays nobody"),
    "shortest-first": ("EASY++", "fill gaps with the shortest jobs first"),
}
_ACTIONS = {
    "smallest-first": "let small, short jobs go ahead of large ones that arrived up to {ageing} earlier",
    "arrival": "queue jobs in order of arrival",
    "last-two": "predict run times from each user's last two jobs",
    "limit": "plan with users' time limits",
    "best-fit": "place each job on the fullest node that has room",
}
_NO_GAIN = {
    "contradicted": ("No advice", "The log and the cluster's size do not agree, so the replays support no conclusion."),
    "too_few_jobs": ("No advice", f"Fewer than {MIN_JOBS} jobs ran, which is too few to compare scheduling policies."),
    "no_waiting": (
        "None needed",
        "In the replay, jobs wait under a minute on average, so scheduling has little to gain.",
    ),
    "unexplained_waits": (
        "No advice",
        "Hardly any job waits in the replay. The recorded waits come from something that it lacks, such as per-user "
        "limits, down time or jobs missing from the log.",
    ),
    "unknown_waits": (
        "No advice",
        "The log records no waits and the replay shows hardly any, so there is nothing to judge by.",
    ),
    "no_clear_gain": (
        "No clear gain",
        f"No change that was tried cut the mean wait by {MIN_GAIN_PCT}% every time without hurting other jobs.",
    ),
}


@dataclass(frozen=True)
class Answer:
    question: str
    figure: str
    text: str
    basis: str | None
    caveat: str | None = None


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.1f}" if value >= 0.1 else f"{value:.1g}"


def percent(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.1:
        return "<0.1%"
    return f"{value:.1f}%" if 0 < value < 9.95 or 99.5 <= value < 100 else f"{value:,.0f}%"


def change(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return "0%" if abs(value) < 0.5 else f"{value:+,.0f}%".replace("-", "−")


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(seconds)


def policy_label(policy: Policy) -> str:
    parts = [_BACKFILLS.get(policy.backfill, (policy.backfill,))[0]]
    parts += [f"small jobs first by {_ageing(policy)}"] if policy.order == "smallest-first" else []
    parts += ["fullest node first"] if policy.placement == "best-fit" else []
    return ", ".join(parts)


def _ageing(policy: Policy) -> str:
    return duration(policy.ageing_s).replace(".0 ", " ")


def remark(scenario: Scenario, comparison: Comparison) -> str | None:
    """What a scenario's row does not show: how it fared when repeated, and whom it hurts."""
    if scenario.unfit_jobs:
        return f"Without {counted(scenario.unfit_jobs, 'job')} that would no longer fit."
    if scenario.kind != "scheduling" or (scenario.mean_wait_change_pct or 0) >= 0:
        return None
    repeated = next((result for result in comparison.repeated if result.name == scenario.name), None)
    result, over = (repeated, f"over {repeated.replays} replays ") if repeated else (scenario, "")
    if (result.p99_wait_change_pct or 0) > MAX_TAIL_RISE_PCT:
        return f"But {over}the 1-in-100 wait grows by {percent(result.p99_wait_change_pct)}."
    if not is_harmless(result):
        return f"But {over}the wait per user grows by {percent(result.mean_user_wait_change_pct)}."
    if repeated and not is_steady(repeated):
        return f"But {over}the change runs from {' to '.join(map(change, repeated.mean_wait_change_range_pct))}."
    return f"{change(repeated.mean_wait_change_pct)} on average {over.strip()}." if repeated else None


def scenario_label(scenario: Scenario, study: Study) -> str:
    if scenario.kind == "scheduling" or not (study.comparison and scenario.capacity):
        return policy_label(scenario.policy)
    now = study.comparison.baseline.capacity or scenario.capacity
    direction = "more" if scenario.capacity > now else "fewer"
    noun = RESOURCE_NOUNS[study.resource]
    return f"{abs(scenario.capacity / now - 1):.0%} {direction} {noun}s ({scenario.capacity:,})"


def record_basis(study: Study) -> str:
    """The label for figures that come straight from the log."""
    return "generated" if "generated" in study.traits else "simulated" if study.traits else "measured"


def use_basis(study: Study) -> str:
    assumed = study.cluster_origin == "inferred" or (study.use is not None and study.waits is None)
    return "assumed" if assumed else record_basis(study)


def answers(study: Study) -> tuple[Answer, Answer, Answer]:
    return _how_full(study), _how_long(study), _best_change(study)


def _how_full(study: Study) -> Answer:
    question, use, noun = "How full was the cluster?", study.use, RESOURCE_NOUNS[study.resource]
    if use is None:
        return Answer(question, "Unknown", "The log does not say when jobs ran.", None)
    if use.used_pct is None or use.capacity is None:
        text = f"Jobs held {number(use.used_hours)} {noun}-hours, but the cluster's size is unknown."
        return Answer(question, "Unknown", text, record_basis(study))
    whose = "The chosen jobs" if use.unselected_hours else "Jobs"
    inferred = "an inferred " if study.cluster_origin == "inferred" else "its "
    text = f"{whose} held {percent(use.used_pct)} of {inferred}{counted(use.capacity, noun)} on average."
    if use.idle_wanted_pct:
        text += f" Another {percent(use.idle_wanted_pct)} stood idle while jobs waited for {noun}s."
    if (other := study.other_use) and other.used_pct is not None:
        text += f" They held {percent(other.used_pct)} of the {RESOURCE_NOUNS[other.resource]}s.".replace("They", whose)
    return Answer(question, percent(use.used_pct), text, use_basis(study))


def _how_long(study: Study) -> Answer:
    question = "How long did people wait?"
    if study.waits is None:
        return Answer(question, "Unknown", "The log has no job with both a submit and a start time.", None)
    waits = study.waits.overall
    half = "Half started at once" if waits.median_wait_s < 1 else f"Half started within {duration(waits.median_wait_s)}"
    text = f"A job waited {duration(waits.mean_wait_s)} on average. {half}"
    text += f", and 1 in 20 waited over {duration(waits.p95_wait_s)}." if waits.jobs >= 20 and waits.p95_wait_s else "."
    if holders := study.waits.with_resource:
        text += f" Jobs with {RESOURCE_NOUNS[study.resource]}s waited {duration(holders.mean_wait_s)} on average."
    caveat = None
    if study.waits.still_waiting_jobs * 50 > waits.jobs:
        queued, so_far = counted(study.waits.still_waiting_jobs, "more job"), duration(study.waits.still_waiting_mean_s)
        caveat = f"That leaves out {queued} still waiting at the end, for {so_far} on average."
    return Answer(question, duration(waits.mean_wait_s), text, record_basis(study), caveat)


def _best_change(study: Study) -> Answer:
    question, comparison = "Which change would help most?", study.comparison
    if comparison is None:
        return Answer(question, "Unknown", "The log lacks what is needed to try other scheduling policies on it.", None)
    best, baseline = comparison.best, comparison.baseline
    if best is None:
        if comparison.reason not in ("no_waiting", "no_clear_gain"):
            return Answer(question, *_NO_GAIN[comparison.reason], None)
        return Answer(question, *_NO_GAIN[comparison.reason], baseline.basis, fit_caveat(comparison))
    policy = next(scenario.policy for scenario in comparison.scenarios if scenario.name == best.name)
    most, least = (round(-value) for value in best.mean_wait_change_range_pct)
    text = (
        f"{_actions(baseline.policy, policy)}. In {best.replays} replays of the same jobs, that cut a mean wait "
        f"of {duration(baseline.stats.mean_wait_s)} by {f'{least} to {most}' if least != most else least}%."
    )
    if (per_user := best.mean_user_wait_change_pct) is not None and (study.users or 0) > 1:
        lopsided = "Most of the gain goes to one user: counting" if (best.top_user_gain_pct or 0) > 50 else "Counting"
        moves = f"{'falls' if per_user < 0 else 'rises'} by {abs(per_user):.0f}%"
        text += f" {lopsided} users equally, the wait {moves if abs(per_user) >= 1 else 'hardly changes'}."
    figure = f"{percent(-best.mean_wait_change_pct)} less waiting"
    return Answer(question, figure, text, baseline.basis, fit_caveat(comparison))


def fit_figures(fit: Fit) -> str:
    """The figure that decided the grade, replayed and recorded."""
    name = "mean wait" if fit.worst_figure == "mean_wait_s" else "1-in-20 wait"
    replayed, recorded = (duration(getattr(side, fit.worst_figure)) for side in (fit.replayed, fit.recorded))
    return f"a {name} of {replayed}, where the log has {recorded}"


def fit_caveat(comparison: Comparison) -> str | None:
    fit = comparison.fit
    if fit is None:
        return "The log records no waits to check the replay against."
    if fit.grade == "good":
        return None
    text = f"The replay matches the record {'only roughly' if fit.grade == 'fair' else 'poorly'}: {fit_figures(fit)}."
    return f"{text} Treat the gain as a lead to test, not a forecast." if comparison.best else text


def _actions(baseline: Policy, best: Policy) -> str:
    changed = [
        getattr(best, part)
        for part in ("order", "estimate", "placement")
        if getattr(best, part) != getattr(baseline, part)
    ]
    changed += [best.order] if best.ageing_s != baseline.ageing_s and best.order not in changed else []
    actions = [_ACTIONS[part].format(ageing=_ageing(best)) for part in changed if part in _ACTIONS]
    if best.backfill != baseline.backfill and best.backfill in _BACKFILLS:
        actions.append(_BACKFILLS[best.backfill][1])
    *others, last = actions or [f"schedule by {best.name}"]
    text = f"{', '.join(others)}, and {last}" if others else last
    return text[0].upper() + text[1:]
