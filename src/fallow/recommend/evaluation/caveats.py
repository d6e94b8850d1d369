"""The warnings that go with every gain."""

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.model.units import DAY, counted, format_duration
from fallow.replay.calibration.baseline import Baseline, Model
from fallow.replay.calibration.fit import Fit

SHORT_LOG_S = 14 * DAY
_WORTH_SAYING_PCT = 0.05
_FIGURES = {"mean_wait_s": "mean wait", "p95_wait_s": "1-in-20 wait", "median_wait_s": "median wait"}


def caveats(fit: Fit | None, baseline: Baseline, scope: Scope, span_s: int) -> tuple[Notice, ...]:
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
    elif (ratio := fit.earlier_mean_wait_ratio) and not 0.5 <= ratio <= 2:
        texts.append(
            f"In the earlier half, where changes are chosen, the replay's mean wait is {ratio:.2f} times the log's."
        )
    for what, pct in (("Reservations", model.reserved_pct), ("Preempted runs", model.preempted_pct)):
        if pct and pct >= _WORTH_SAYING_PCT:
            texts.append(f"{what} took {pct:.{int(pct < 10)}f}% of the hours, and the model does not know of them.")
    if span_s < SHORT_LOG_S:
        texts.append(f"The jobs arrived within {format_duration(span_s)}, and other weeks may differ.")
    return tuple(Notice("warning", text) for text in texts)


def fit_figures(fit: Fit) -> str:
    """The figure that decided the grade, in words."""
    if fit.worst_figure == "daily_use_error_pct":
        return f"a day's use that is off by {fit.daily_use_error_pct:.0f} points on average"
    replayed, recorded = (format_duration(getattr(side, fit.worst_figure)) for side in (fit.replayed, fit.recorded))
    return f"a {_FIGURES[fit.worst_figure]} of {replayed}, where the log has {recorded}"


def inference_notices(model: Model, resource: Resource) -> list[Notice]:
    if (inferred := model.inferred) is None:
        return []
    parts = [
        inferred.mean_capacity_pct
        and f"capacity day by day ({inferred.mean_capacity_pct:.0f}% of the {RESOURCE_NOUNS[resource]}s on average)",
        inferred.user_caps.height and f"caps on {counted(inferred.user_caps.height, 'user')}",
        inferred.fair_share and "priority by fair share",
    ]
    found = "; ".join(part for part in parts if isinstance(part, str))
    return [Notice("note", f"Inferred from the record for the Slurm model: {found}. --no-calibrate leaves that out.")]
