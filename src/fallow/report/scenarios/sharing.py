"""The sentences about sharing GPUs, which the page, the terminal and the note share."""

from dataclasses import dataclass

from fallow.model.units import counted
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.evaluation.scoring import wins
from fallow.recommend.search.sharing import Sharing
from fallow.replay.sharing.effects import Effects
from fallow.report.render.figures import Answer, change, duration, number, percent, size
from fallow.report.scenarios import advice

NOT_ISOLATED = (
    "Shards only count jobs. They limit neither memory nor compute, and jobs of different users land on one GPU. "
    "A job that outgrows its share can make its neighbours run out of memory, and a fault that resets the GPU ends "
    "them all. Jobs on a GPU can see each other's processes and memory use."
)


@dataclass(frozen=True)
class Told:
    """The report's section on sharing. `rows` are the scenarios that share, then the one with perfect knowledge."""

    answer: Answer
    details: tuple[str, ...]
    rows: tuple[ScenarioResult, ...]
    not_isolated: str = NOT_ISOLATED


def told(comparison: Comparison) -> Told | None:
    sharing = comparison.sharing
    if not (sharing and (shards := comparison.named(sharing.shards)) and (effects := shards.sharing)):
        return None
    text = f"{advice.label(shards, comparison, 'gpus')}. {advice.gain(shards, comparison)}"
    figure = advice.less_waiting(shards)
    if sharing.profiles:
        figure = f"{_spanned([change(pct) for pct in _changes(sharing.profiles)])} in waiting"
    if not sharing.recommended:
        figure = "Not with the best change" if wins(shards) else "No clear gain"
        text += f" Refused: {advice.harm(shards)}." if shards.refused else ""
    caveat = _assumption(sharing) if sharing.profiles else None
    answer = Answer("What would sharing GPUs gain?", figure, text, shards.basis, caveat)
    details = (_hours_freed(shards, effects, sharing), costs(effects), _beside(comparison, sharing))
    rows = (*(scenario for scenario in comparison.scenarios if scenario.sharing), *filter(None, [sharing.ceiling]))
    return Told(answer, tuple(filter(None, details)), rows)


def effect_rows(effects: Effects) -> list[tuple[str, str]]:
    return [
        ("Shared GPUs", number(effects.cards)),
        ("Jobs that shared", f"{effects.sharing_jobs:,.0f} ({percent(effects.sharing_jobs_pct)})"),
        ("GPU-hours freed", number(effects.freed_gpu_hours)),
        ("Sharers' run time", change(effects.mean_slowdown_pct)),
        ("Outgrew their share", f"{effects.outgrown_jobs:,.0f}"),
        ("Put at risk by those", f"{effects.at_risk_jobs:,.0f}"),
        ("Slowed past their limit", f"{effects.timed_out_jobs:,.0f}"),
    ]


def _changes(profiles: tuple[ScenarioResult, ...]) -> list[float]:
    return sorted(scenario.claimed_change_pct for scenario in profiles)


def _spanned(texts: list[str]) -> str:
    return " to ".join(dict.fromkeys([texts[0], texts[-1]]))


def _assumption(sharing: Sharing) -> str:
    light = [f"{s.change.sharing.light_pct}%" for s in sharing.profiles if s.change and s.change.sharing]
    known = f"Only {percent(sharing.measured_pct)}" if sharing.measured_pct else "None"
    return (
        f"{known} of the one-GPU jobs' hours have measured use, so it is assumed that {_spanned(light)} of users' "
        "series of jobs are light. Other figures are for the middle of that. Measure with `fallow monitor` first."
    )


def _hours_freed(shards: ScenarioResult, effects: Effects, sharing: Sharing) -> str:
    freed = sorted(s.sharing.freed_gpu_hours for s in sharing.profiles or [shards] if s.sharing)
    hours = _spanned([f"{hours:,.0f}" for hours in freed])
    text = (
        f"{counted(effects.sharing_jobs, 'job')} ({percent(effects.sharing_jobs_pct)}) would share, chosen by their "
        f"user's earlier runs of the same name on GPUs of {size(sharing.card_mib)}. That frees {hours} GPU-hours."
    )
    if (room := shards.headroom) and room.load_pct >= 0.5:
        more = f"{'Over' if room.at_least else 'About'} {room.load_pct:.0f}% more load"
        text += f" {more} would fit at today's mean and 1-in-20 wait."
    return text


def costs(effects: Effects) -> str:
    if effects.mean_slowdown_pct is None:
        return ""
    return (
        f"Sharers run {percent(effects.mean_slowdown_pct)} longer, and 1 in 20 over "
        f"{percent(effects.p95_slowdown_pct)} longer. {counted(effects.outgrown_jobs, 'job')} would outgrow their "
        f"share and put {counted(effects.at_risk_jobs, 'neighbour')} at risk, and {effects.timed_out_jobs:,.0f} would "
        "be slowed past their time limit. The replay reruns both kinds on a whole GPU. Slower runs and lost tries add "
        f"{duration(effects.mean_added_run_s)} to the average job, which the waits above leave out."
    )


def _beside(comparison: Comparison, sharing: Sharing) -> str:
    texts = []
    if (both := comparison.named(sharing.combined)) and (alone := comparison.winner):
        texts.append(
            f"With the best change to scheduling as well, the mean wait moves by {change(both.mean_wait_change_pct)}, "
            f"against {change(alone.mean_wait_change_pct)} for that change alone."
            + (f" The pair is refused: {advice.harm(both)}." if both.refused else "")
        )
    if ceiling := sharing.ceiling:
        gain = change(ceiling.mean_wait_change_pct)
        texts.append(f"If every job's use were known in advance, sharing alone would give {gain}.")
    return " ".join(texts)
