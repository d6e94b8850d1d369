"""Rendering a template as one self-contained HTML file, and the report's own page."""

import zlib
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.resources import files

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from fallow import __version__
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.recommend.evaluation import results as scenarios
from fallow.recommend.evaluation.caveats import divergence_text, fit_figures
from fallow.report.cluster import charts, wording, work
from fallow.report.cluster.study import Study
from fallow.report.mpi.stored import mpi_answer
from fallow.report.price import wording as price_wording
from fallow.report.price.charts import forecast_charts
from fallow.report.render.figures import BANNERS, Slice
from fallow.report.render.templating import templates
from fallow.report.scenarios import advice, plan, policy, sharing

OUTCOME_LABELS = {
    "completed": "Completed",
    "unfinished": "Not finished yet",
    "other": "Outcome not recorded",
    "cancelled": "Cancelled",
    "requeued": "Requeued or preempted",
    "timed_out": "Timed out",
    "failed": "Failed",
    "node_failed": "Node failed",
}


@dataclass(frozen=True)
class PortalParts:
    """What the portal adds to a page: the relative address of its `root`, its bar, and HTML to go under the heading."""

    root: str
    bar: Markup
    lead: Markup = field(default_factory=Markup)


def render(template: str, portal: PortalParts | None = None, **values: object) -> str:
    """A page that needs nothing else, or one for the portal, which serves the scripts."""
    page = _environment().get_template(template)
    values = {"trace": None, "figures": {}} | values
    return page.render(values, portal=portal, script=partial(_script, portal), version=__version__)


def fragment(template: str, **values: object) -> Markup:
    return Markup(_environment().get_template(template).render(values))


@cache
def _environment() -> Environment:
    return templates(loader=PackageLoader("fallow.report"), autoescape=True)


def _script(portal: PortalParts | None, name: str) -> Markup:
    if portal:
        return Markup('<script src="{}scripts/{}?{}"></script>').format(portal.root, name, script_version(name))
    return Markup(f"<script>{script_text(name)}</script>")


@cache
def script_text(name: str) -> str:
    if name != "plotly.js":
        return (files("fallow.report") / "templates" / name).read_text(encoding="utf-8")
    # Only a page needs it, and the terminal's views share this module.
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


@cache
def script_version(name: str) -> int:
    """It changes with the script, so that browsers can keep each for good."""
    return zlib.crc32(script_text(name).encode())


def render_page(study: Study, portal: PortalParts | None = None) -> str:
    replayed = study.comparison.baseline if study.comparison else study.delivery
    return render(
        "report.html",
        portal,
        study=study,
        wording=wording,
        banners=BANNERS,
        advice=advice,
        policy=policy,
        plans=plan,
        plan=plan.told(study.plan, study.comparison, study.resource),
        answers=wording.answers(study),
        scenarios=scenarios,
        fit_figures=fit_figures,
        divergence_text=divergence_text,
        replay_basis=replayed.basis if replayed else None,
        noun=RESOURCE_NOUNS[study.resource],
        nouns=RESOURCE_NOUNS,
        basis=study.basis,
        warnings=[notice for notice in study.notices if notice.level == "warning"],
        notes=[notice for notice in study.notices if notice.level == "note"],
        slices=_slices(study),
        outcome_labels=OUTCOME_LABELS,
        work=work,
        told=study.comparison and sharing.told(study.comparison),
        pricing=study.pricing,
        prices=price_wording,
        mpi_answer=study.mpi and mpi_answer(study.mpi),
        figures=charts.figures(study) | (forecast_charts(study.pricing) if study.pricing else {}),
    )


def _slices(study: Study) -> list[Slice]:
    """Every hour of the period, by what became of it."""
    use = study.use
    if use is None:
        return []
    by_outcome = dict(study.by_outcome.select("outcome", "hours").iter_rows())
    parts = [(key, label, by_outcome.get(key)) for key, label in OUTCOME_LABELS.items()]
    unwanted_hours = (use.idle_hours or 0) - (use.idle_wanted_hours or 0)
    parts += [
        ("others", "Other jobs", use.unselected_hours),
        ("down", "Down", use.down_hours),
        ("maintenance", "Maintenance", use.maintenance_hours),
        ("reserved", "Reserved, but unused", use.reserved_hours),
        ("idle_wanted", "Idle while jobs waited", use.idle_wanted_hours),
        ("idle", "Idle" if use.idle_wanted_hours is None else "Idle, not asked for", unwanted_hours),
    ]
    total = use.capacity_hours or use.used_hours
    return [
        Slice(key, label, hours, 100 * hours / total) for key, label, hours in parts if hours and hours > total * 1e-9
    ]
