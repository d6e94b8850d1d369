"""The sentences about the plan, which the page, the terminal and the note share."""

from dataclasses import dataclass

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.units import counted
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.plan import LEAST_GAIN_PCT, Gain, Option, Plan, Step
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.sharing.effects import Effects
from fallow.report.render.figures import Answer, change, number, percent
from fallow.report.render.terminal import answer_lines, wrapped
from fallow.report.scenarios import advice, whatif

QUESTION = "What would win hours back?"
DECISION = "The site's decision"
_VERDICTS = {
    "little_gain": f"Under {LEAST_GAIN_PCT}% more work fits.",
    "not_confirmed": "In the later half it added too little, or no more than chance.",
    "does_not_fit": "Some jobs could no longer run.",
    "not_needed": "Others ranked higher.",
}


@dataclass(frozen=True)
class ToldStep:
    action: str
    gain: str
    basis: str
    mark: str | None
    cost: str
    folder: str | None


@dataclass(frozen=True)
class Told:
    """`shorter_waits` tells of a change that cuts waits but is no step, and `if_measured` what measuring would add."""

    answer: Answer
    steps: tuple[ToldStep, ...]
    shorter_waits: str | None
    if_measured: str | None


def told(plan: Plan | None, comparison: Comparison | None, resource: Resource) -> Told | None:
    if not (plan and comparison):
        return None
    others = _shorter_waits(plan, comparison, resource), _if_measured(plan)
    if not plan.gain:
        text = f"No change that was tried lets {LEAST_GAIN_PCT}% more work fit at today's waits without doing harm."
        sure = _how_sure(comparison)
        return Told(Answer(QUESTION, "No clear gain", text, comparison.baseline.basis, sure), (), *others)
    gain, last = plan.gain, plan.steps[-1].together
    low, high = gain.more_work_range_pct
    causes = "chance and what is assumed of people" if last.assumptions else "chance"
    sure = f"With {causes}, replays gave {change(low)} to {change(high)}."
    sure += f" {_how_sure(comparison)}"
    is_bound = last.headroom is not None and last.headroom.at_least
    figure = f"{'over ' * is_bound}{gain.more_work_pct:.0f}% more work"
    steps, how_much = "This step" if len(plan.steps) == 1 else "Together, these steps", "that much more"
    if not (comparison.fit and comparison.fit.grade == "good"):
        figure, how_much = "a lead to test", figure
    text = f"{steps} would let {how_much} through at today's waits. {_worth(gain, resource)}"
    answer = Answer(QUESTION, figure[0].upper() + figure[1:], text, last.basis, sure)
    return Told(answer, tuple(_step(step, plan, resource) for step in plan.steps), *others)


def action(changes: ChangeSet, resource: Resource) -> str:
    return (
        "Let jobs that earlier runs show to be light share GPUs"
        if changes.sharing
        else whatif.action(changes, resource)
    )


def cost_to_users(changes: ChangeSet, jobs: JobChanges, effects: Effects | None) -> str:
    if changes.sharing and effects:
        failing = counted(effects.outgrown_jobs + effects.timed_out_jobs, "job")
        return f"Sharers run {percent(effects.mean_slowdown_pct)} longer, and {failing} must run again."
    return whatif.costs(jobs)


def verdict(option: Option, plan: Plan) -> str:
    if option.verdict == "step":
        return f"Step {1 + [step.name for step in plan.steps].index(option.name)}."
    return f"Refused: {advice.HARMS[option.harm]}." if option.harm else _VERDICTS[option.verdict]


def link(rule: str, plan: Plan | None) -> tuple[str, str] | None:
    """The anchor and the text of a link from a finding to the step, or else the option, that addresses it."""
    for nth, step in enumerate(plan.steps if plan else (), 1):
        if rule in step.addresses:
            return f"step-{nth}", f"Step {nth} of the plan"
    tried = any(rule in option.addresses for option in (plan.options if plan else ()))
    return ("options", "Weighed for the plan") if tried else None


def plan_lines(found: Told) -> str:
    lines = [answer_lines(found.answer).rstrip("\n")]
    for nth, step in enumerate(found.steps, 1):
        mark = f" {step.mark}." if step.mark else ""
        lines.append(wrapped(f"{step.action}: {step.gain} [{step.basis}].{mark} {step.cost}", f"  {nth}. ", "     "))
    return "\n".join(lines + ([wrapped(found.if_measured, "  ")] if found.if_measured else [])) + "\n"


def _how_sure(comparison: Comparison) -> str:
    """Every warning that goes with a gain, but without replayed waits, which would stand beside the recorded one."""
    grade = comparison.fit.grade if comparison.fit else None
    fit = {"good": "The replay matches the record well.", "fair": "The replay matches the record only roughly."}
    others = (notice.text for notice in comparison.baseline.notices[grade == "fair" :] if notice.level == "warning")
    return " ".join(filter(None, [fit.get(grade or ""), *others]))


def _worth(gain: Gain, resource: Resource) -> str:
    text = f"It would keep {counted(max(1, gain.amount), f'more {RESOURCE_NOUNS[resource]}')} busy"
    if not gain.money_a_year:
        return f"{text}."
    money = number(float(f"{gain.money_a_year:.2g}"))
    price = f"{gain.price_per_gpu_hour:g} {gain.currency}"
    return f"{text}, worth {money} {gain.currency} a year at an assumed {price} a GPU-hour."


def _step(step: Step, plan: Plan, resource: Resource) -> ToldStep:
    jobs, changes = step.job_changes, step.change
    costs = [cost_to_users(changes, jobs, step.together.sharing)]
    if counts := costs[0]:
        costs = [f"Among the last {counted(step.together.stats.jobs, 'job')}, {counts[0].lower()}{counts[1:]}"]
    if changes.cancel_idle_s and not plan.sees_pauses:
        costs.append("The harm is understated: summaries hide jobs that pause and then work again.")
    if changes.backlog_pct:
        share = percent(100 * jobs.lost_hours / (jobs.lost_hours + jobs.gained_hours or 1))
        costs.append(f"It needs such work for {changes.backlog_pct:g}% of the cluster, and loses {share} of its hours.")
    if changes.user_cap:
        costs.append("The heaviest users wait longer.")
    mark = DECISION if step.is_decision else None
    return ToldStep(
        action(changes, resource),
        change(step.added_work_pct),
        step.basis,
        mark,
        " ".join(filter(None, costs)),
        step.folder,
    )


def _shorter_waits(plan: Plan, comparison: Comparison, resource: Resource) -> str | None:
    best = comparison.winner
    if not best or any(step.change == best.change for step in plan.steps):
        return None
    how = advice.label(best, comparison, resource)
    return f"Not a step, as it frees no hours, but {advice.less_waiting(best)}: {how}."


def _if_measured(plan: Plan) -> str | None:
    if plan.measured_pct is None or plan.sees_pauses:
        return None
    if plan.measured_pct:
        return (
            "Samples from `fallow monitor` would also show jobs that pause or finish early, and which could be ended."
        )
    return (
        "No GPU was measured. With `fallow monitor`, a plan could also end idle jobs, trim unused GPUs and share them."
    )
