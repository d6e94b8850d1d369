"""The sentences about changes, which the page, the terminal and the note share."""

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.units import counted, listed
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation import outcome, support
from fallow.recommend.evaluation.caveats import divergence_text, fit_figures
from fallow.recommend.evaluation.delivery import MIN_JOBS_AFTER, Delivery
from fallow.recommend.evaluation.equivalents import Equivalent
from fallow.recommend.evaluation.results import MIN_GAIN_PCT, MIN_REPLAYS, ScenarioResult
from fallow.recommend.evaluation.scoring import wins
from fallow.recommend.recommendation import Recommendation
from fallow.replay.changes.change_set import ChangeSet
from fallow.report.render.figures import UNKNOWN, Answer, change, duration, percent
from fallow.report.scenarios import policy

POLICY_LABELS = {
    "slurm": "Slurm as it is today",
    "fcfs": "First come, first served",
    "easy": "EASY backfill",
    "conservative": "Conservative backfill",
    "easy++": "EASY++",
}
HARMS = {
    "size_class": "starves jobs of one size",
    "longest_wait": "the longest wait grows too much",
    "tail": "the 99th-percentile wait grows too much",
    "users": "the wait rises when users count equally",
    "record": "it does not clearly beat the waits that were really recorded",
    "preemptions": "more jobs are preempted",
    "slowed": "jobs lose more by running slower than they gain in the queue",
}
LIMITS_ON_HARM = (
    "It is refused if the wait with users weighed equally grows at all, the 99th-percentile wait by over "
    f"{outcome.MAX_TAIL_RISE_PCT}%, that of one size of job by over {outcome.MAX_SIZE_RISE_PCT}%, or the longest "
    f"by over {outcome.MAX_LONGEST_RISE_PCT}%, or if over {outcome.MAX_PREEMPTIONS_RISE_PCT}% more runs are preempted. "
    "In the earlier half the limits are tighter. It must beat the recorded waits too."
)
VETOED = "Less certain than usual: the change that did best in the earlier half did not hold up in the later one."
_NO_GAIN = {
    "contradicted": "The log and the cluster as described do not agree, so the replays support no conclusion.",
    "too_few_jobs": f"The log is too short to support a conclusion: fewer than {support.MIN_JOBS} jobs ran.",
    "too_short": "The log is too short to support a conclusion: its jobs arrived in less time than "
    f"{support.MIN_SPAN_IN_RUNS} average runs take, or nearly all at once.",
    "no_waiting": "There is no queue to shorten: in at least half of the log, jobs hardly wait.",
    "unexplained_waits": "Hardly any job waits in the replay, for at least half of the log. The recorded waits "
    "come from something that it lacks, such as limits, reservations or jobs missing from the log.",
    "unknown_waits": "The log records no waits and the replay shows hardly any, so there is nothing to judge by.",
    "no_clear_gain": "No change to scheduling was shown to cut the mean wait by "
    f"{MIN_GAIN_PCT}% or more, and by more than chance would, without hurting other jobs or overriding priorities.",
    "out_of_time": "The time budget ran out before any change was shown to help. Raise --budget.",
}


def actions(found: ChangeSet, resource: Resource) -> list[str]:
    return [action for part in found.parts if (action := part.action(resource))]


def label(scenario: ScenarioResult, comparison: Comparison, resource: Resource) -> str:
    if scenario.change and (plan := scenario.change.sharing) and scenario.sharing and comparison.sharing:
        how = {"shards": "as shards", "mps": "as shards, with MPS within each user"}.get(plan.method)
        how = how or f"as MIG slices of {plan.profile and plan.profile.name(comparison.sharing.card_mib)}"
        text: str = (
            f"Share {counted(scenario.sharing.cards, 'GPU')} {how}" + ", with perfect knowledge" * plan.foresight
        )
        return text + ", and make the best change to scheduling" * bool(actions(scenario.change, resource))
    if scenario.change:
        *others, last = actions(scenario.change, resource)
        text = f"{', '.join(others)}, and {last}" if others else last
        return text[0].upper() + text[1:]
    if scenario.kind == "capacity" and scenario.capacity and (now := comparison.baseline.capacity):
        direction = "more" if scenario.capacity > now else "fewer"
        return f"{abs(scenario.capacity / now - 1):.0%} {direction} {RESOURCE_NOUNS[resource]}s ({scenario.capacity:,})"
    if scenario.name.startswith("slurm") and not comparison.model.configured:
        return "Slurm, with defaults for what was not given" + (", calibrated" if comparison.model.inferred else "")
    return POLICY_LABELS.get(scenario.name, scenario.name)


def interval(scenario: ScenarioResult | Delivery) -> str:
    spread = scenario.mean_wait_change_range_pct
    return " to ".join(map(change, spread)) if spread else UNKNOWN


def harm(scenario: ScenarioResult) -> str:
    """Why a change was refused. The figures shown are the later half's, so harm in the earlier half is labelled."""
    return HARMS[scenario.refused or ""] + ", in the earlier half" * (scenario.refused_half == "earlier")


def extra_amount(same: Equivalent) -> str:
    return f"{same.extra:,.{int(same.extra < 10 and not float(same.extra).is_integer())}f}"


def remark(scenario: ScenarioResult) -> str | None:
    """What a scenario's figures do not show: whom it hurts, and whether it is luck."""
    if scenario.unfit_jobs:
        return f"Without {counted(scenario.unfit_jobs, 'job')} that would no longer fit."
    if scenario.refused:
        return f"Refused: {harm(scenario)}."
    if not scenario.change:
        return None
    if scenario.replays < MIN_REPLAYS:
        return f"Only {counted(scenario.replays, 'replay')}, so it may be chance."
    spread = f"{interval(scenario)} over {scenario.replays} replays."
    return spread if scenario.beats_noise else f"No clear gain: {spread}"


def caveat(comparison: Comparison) -> str | None:
    return " ".join(notice.text for notice in comparison.baseline.notices) or None


def best_change(comparison: Comparison | None, resource: Resource) -> Answer:
    question = "Which change to scheduling would cut waits most?"
    if comparison is None:
        return Answer(question, "Unknown", "The log lacks what is needed to try other scheduling on it.", None)
    best, baseline = comparison.winner, comparison.baseline
    if best is None:
        if comparison.reason == "poor_fit" and comparison.fit:
            fit = comparison.fit
            where = "for the log's later half, " if fit.since else ""
            text = f"The replay does not match this cluster: {where}it gives {fit_figures(fit)}."
            text += " In the earlier half, where changes are chosen, it fits poorly." * (fit.grade != "poor")
            parts = text, "Any gain could be its own error.", divergence_text(fit), *comparison.remedies[:1]
            return Answer(question, "No advice", " ".join(filter(None, parts)), None)
        if comparison.reason == "no_clear_gain":
            text = _NO_GAIN[comparison.reason] + _or_policy(comparison) + _or_sharing(comparison)
            return Answer(question, "No clear gain", text, baseline.basis, caveat(comparison))
        return Answer(question, "No advice", _NO_GAIN[comparison.reason], None)
    text = f"{label(best, comparison, resource)}. {gain(best, comparison)} {who_gains(best)}"
    text = f"{text.strip()} {VETOED}" if comparison.first_choice != best.name else text
    text += f" {policy.overrides(best)}" if best.policy else ""
    text = text.strip() + _or_sharing(comparison)
    return Answer(question, less_waiting(best), text, baseline.basis, caveat(comparison))


def less_waiting(scenario: ScenarioResult) -> str:
    return f"{percent(-scenario.claimed_change_pct)} less waiting"


def _or_policy(comparison: Comparison) -> str:
    gains = any(map(wins, comparison.policy_changes))
    return " A change of policy would cut it, and is listed apart." if gains else ""


def _or_sharing(comparison: Comparison) -> str:
    sharing = comparison.sharing
    shards = comparison.named(sharing.shards) if sharing and sharing.recommended and not sharing.profiles else None
    if not (shards and (effects := shards.sharing)):
        return ""
    failing_pct = 100 * (effects.outgrown_jobs + effects.timed_out_jobs) / max(1, effects.sharing_jobs)
    cost = f", but {percent(failing_pct)} of sharers would have to run again" if failing_pct else ""
    return f" Sharing GPUs would by itself cut the mean wait by {percent(-shards.claimed_change_pct)}{cost}."


def gain(scenario: ScenarioResult, comparison: Comparison) -> str:
    before, after = comparison.baseline.stats.mean_wait_s, scenario.stats.mean_wait_s
    text = (
        f"In {scenario.replays} replays of the log's later half, the mean wait {'fell' if after < before else 'went'} "
        f"from {duration(before)} to {duration(after)}."
    )
    spread, fit = scenario.mean_wait_change_range_pct, comparison.fit
    if not (fit and spread and change(scenario.claimed_change_pct) != change(scenario.mean_wait_change_pct)):
        return f"{text} Single replays gave {interval(scenario)}."
    recorded = fit.recorded.mean_wait_s
    from_record = " to ".join(change((100 + pct) * before / recorded - 100) for pct in spread)
    return (
        f"{text} Jobs really waited only {duration(recorded)}, so the gain counts from there. On that basis, single "
        f"replays gave {from_record}."
    )


def policy_gain(scenario: ScenarioResult, comparison: Comparison, resource: Resource) -> str:
    text = f"{label(scenario, comparison, resource)}. The mean wait moves by {change(scenario.claimed_change_pct)}."
    return text if wins(scenario) else f"{text} {remark(scenario)}"


def further_remedies(comparison: Comparison) -> tuple[str, ...]:
    """The remedies that the answer does not already give. For a poor fit, it gives the first."""
    return comparison.remedies[1:] if comparison.reason == "poor_fit" else comparison.remedies


def withheld(result: Recommendation) -> str:
    has_winner, sharing = result.comparison.winner, result.comparison.sharing
    unwritten = {
        "the best change": has_winner and not result.configuration,
        "sharing GPUs": sharing and sharing.recommended and not result.shards,
    }
    return (
        f"No configuration was written for {listed([name for name, is_so in unwritten.items() if is_so])}. To tell "
        f"what is safe here, Fallow needs {listed([found.what for found in result.missing])}. On the cluster, run:"
    )


def who_gains(best: ScenarioResult) -> str:
    per_user = best.mean_user_wait_change_pct
    if per_user is None or best.by_user is None or best.by_user.height < 2:
        return ""
    top_pct = best.top_user_gain_pct or 0
    lopsided = f"Most of the gain goes to one user: {percent(top_pct)} of the time saved. " * (top_pct > 50)
    moves = f"{'falls' if per_user < 0 else 'rises'} by {abs(per_user):.0f}%"
    return f"{lopsided}Counting users equally, the wait {moves if abs(per_user) >= 1 else 'hardly changes'}."


def who_loses(best: ScenarioResult, resource: Resource) -> str:
    """Says who waits longer under the change, by user and by job size."""
    texts = []
    for rows in (best.by_user, best.by_size):
        moved = [] if rows is None else rows.filter(policy.MOVED_CLEARLY).to_dicts()
        worse = [row for row in moved if row["mean_wait_s"] > row["baseline_mean_wait_s"]]
        if rows is best.by_user and rows is not None and rows.height > 1:
            texts.append(
                f"Of {rows.height:,} users, {len(moved) - len(worse):,} wait less and {len(worse):,} wait longer."
            )
        elif rows is best.by_size and worse:
            row = max(worse, key=lambda row: (row["mean_wait_s"] - row["baseline_mean_wait_s"]) * row["jobs"])
            before, after = duration(row["baseline_mean_wait_s"]), duration(row["mean_wait_s"])
            texts.append(
                f"Jobs of {sizes(row, resource)} lose most in total: their mean wait goes from {before} to {after}."
            )
        elif rows is best.by_size:
            texts.append("No size of job waits clearly longer.")
    return " ".join(texts)


def sizes(row: dict[str, float], resource: Resource) -> str:
    largest = counted(row["largest"], RESOURCE_NOUNS[resource])
    return largest if row["smallest"] == row["largest"] else f"{row['smallest']:,}–{largest}"


def equivalents(best: ScenarioResult, baseline: ScenarioResult, resource: Resource) -> str:
    noun, texts = RESOURCE_NOUNS[resource], []
    if same := best.equivalent:
        extra = f"{'over' if same.at_least else 'about'} {extra_amount(same)} more {noun}{'s' * (same.extra != 1)}"
        texts.append(f"With no change, that gain would take {extra} ({change(same.extra_pct)}) where jobs wait.")
    texts.append(f"A new order adds no {noun}-hours: it changes who waits.")
    if (room := best.headroom) and room.load_pct >= 0.5:
        use = f", at {percent(room.used_pct)} use where today has {percent(baseline.used_pct)}" if room.used_pct else ""
        more = f"{'Over' if room.at_least else 'About'} {room.load_pct:.0f}% more load"
        texts.append(f"{more} would fit at today's mean and 1-in-20 wait{use}.")
    elif room:
        texts.append("No more load would fit at today's mean and 1-in-20 wait.")
    return " ".join(texts)


def delivered(delivery: Delivery) -> Answer:
    basis = delivery.basis
    question = f"Did the change of {delivery.since:%-d %b %Y} deliver?"
    if delivery.verdict == "too_few_jobs":
        return Answer(question, "Too early", f"Fewer than {MIN_JOBS_AFTER} jobs have arrived and started since.", None)
    text = (
        f"Since then, jobs have waited {duration(delivery.recorded.mean_wait_s)} on average. Replayed under the old "
        f"settings, they wait {duration(delivery.replayed.mean_wait_s)}."
    )
    if delivery.verdict == "no_waiting":
        return Answer(question, "Cannot tell", f"{text} So there was no queue for the change to shorten.", basis)
    warning = None
    if delivery.corrected_change_pct is None or delivery.fit is None:
        warning = (
            "The log has too little waiting before the change to check the replay against, so there is no verdict."
        )
    else:
        text += f" With chance and the replay's error before the change, the difference is {interval(delivery)}."
        if delivery.fit.grade != "good":
            warning = f"A verdict needs a good fit before the change. The replay gives {fit_figures(delivery.fit)}."
    # The smaller of the two estimates, so that the replay's error never adds to the claim.
    least = min((delivery.mean_wait_change_pct or 0, delivery.corrected_change_pct or 0), key=abs)
    figures = {"delivered": f"Yes: {percent(-least)} less waiting", "worse": f"No: {percent(least)} more waiting"}
    return Answer(question, figures.get(delivery.verdict, "Cannot tell"), text, basis, warning)
