"""The warnings that go with every gain."""

from collections.abc import Mapping

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.model.units import DAY, counted, format_duration
from fallow.replay.calibration.baseline import Baseline, Model
from fallow.replay.calibration.fit import Fit
from fallow.replay.calibration.omissions import Input, lacks_reservations
from fallow.replay.result import Preemptions
from fallow.system.text import printable

SHORT_LOG_S = 14 * DAY
_WORTH_SAYING_PCT = 0.05
# Slurm's own count of preemptions differs by up to 40% between two runs of one workload.
_FAR_OFF, _FEW_RUNS = 1.5, 10
INPUTS: Mapping[Input, str] = {
    "nodes": "the list of nodes",
    "settings": "the scheduler's settings",
    "limits": "the limits on users and accounts",
    "down_time": "down time or reservations",
    "eligible_times": "sacct's Eligible column",
    "features": "the nodes' features",
    "preemption": "the rules of preemption",
}
_FIGURES = {"mean_wait_s": "mean wait", "p95_wait_s": "1-in-20 wait", "median_wait_s": "median wait"}


def caveats(
    fit: Fit | None, preempted: Preemptions | None, baseline: Baseline, scope: Scope, span_s: int
) -> tuple[Notice, ...]:
    model, texts = baseline.model, []
    if not baseline.today.policy.is_slurm:
        texts.append(
            f"Gains are against {baseline.today.policy.name}, so they include how Slurm already differs from that."
        )
    if scope.only_partitions:
        texts.append("Only the chosen partitions were replayed, but settings in slurm.conf apply to the others too.")
    if fit is None:
        texts.append("The log records no waits to check the replay against.")
    elif fit.grade == "poor":
        texts.append(f"The replay matches the record poorly: it gives {fit_figures(fit)}.")
    elif fit.grade == "fair":
        text = f"The replay matches the record only roughly: one run gives {fit_figures(fit)}."
        texts.append(f"{text} Treat any gain as a lead to test.")
    if fit and fit.grade != "poor" and fit.earlier_grade == "poor":
        ratio = fit.earlier_mean_wait_ratio
        figure = f": its mean wait is {ratio:.2f} times the log's" if ratio and not 0.5 <= ratio <= 2 else ""
        texts.append(f"In the earlier half, where changes are chosen, the replay fits poorly{figure}.")
    if preempted:
        fewer, more = sorted((preempted.runs, preempted.recorded_runs))
        if more > max(_FAR_OFF * fewer, fewer + _FEW_RUNS):
            texts.append(f"The replay preempts {preempted.runs:,} runs, where the log has {preempted.recorded_runs:,}.")
    lacks = {
        "Reservations": (model.reserved_pct, lacks_reservations(baseline.today, scope)),
        "Preempted runs": (model.preempted_pct, baseline.today.workload.preempted is None),
    }
    for what, (pct, is_unknown) in lacks.items():
        if pct and pct >= _WORTH_SAYING_PCT and is_unknown:
            texts.append(f"{what} took {pct:.{int(pct < 10)}f}% of the hours, and the replay lacks rules for them.")
    if span_s < SHORT_LOG_S:
        texts.append(f"The jobs arrived within {format_duration(span_s)}, and other weeks may differ.")
    return tuple(Notice("warning", text) for text in texts)


def fit_figures(fit: Fit) -> str:
    """The figure that decided the grade, in words."""
    if fit.worst_figure == "daily_use_error_pct":
        return f"a day's use that is off by {fit.daily_use_error_pct:.0f} points on average"
    replayed, recorded = (format_duration(getattr(side, fit.worst_figure)) for side in (fit.replayed, fit.recorded))
    return f"a {_FIGURES[fit.worst_figure]} of {replayed}, where the log has {recorded}"


def divergence_text(fit: Fit) -> str:
    """Where and when the replay parts from the record, and the likeliest cause. Empty for a good fit."""
    if not (found := fit.divergence):
        return ""
    where = f" in partition {printable(found.partition)}" if found.partition else ""
    counts = (f"{count:,.{int(count < 10)}f}" for count in (found.replayed_waiting_jobs, found.recorded_waiting_jobs))
    when = f"from {found.since:%Y-%m-%d %H:%M} to {found.until:%Y-%m-%d %H:%M} UTC"
    text = f"The replay differs most from the record{where} {when}."
    text += " On average {} jobs wait then in the replay, and {} in the log.".format(*counts)
    if found.missing:
        return f"{text} The likeliest missing input is {INPUTS[found.missing]}."
    return f"{text} The cause is unknown. Look for jobs that were held or moved then, or a change of settings."


def inference_notices(model: Model, resource: Resource) -> list[Notice]:
    if (inferred := model.inferred) is None:
        return []
    parts = [
        inferred.mean_capacity_pct
        and f"capacity day by day ({inferred.mean_capacity_pct:.0f}% of the {RESOURCE_NOUNS[resource]}s on average)",
        inferred.user_caps.height and f"caps on {counted(inferred.user_caps.height, 'user')}",
        inferred.fair_share and "priority by fair share",
        inferred.recorded_priority and "the order of jobs, from their priorities",
    ]
    found = "; ".join(part for part in parts if isinstance(part, str))
    return [Notice("note", f"Inferred from the record for the Slurm model: {found}. --no-calibrate leaves that out.")]
