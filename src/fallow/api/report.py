"""Assembling the parts of a report."""

from datetime import UTC, datetime
from pathlib import Path

from fallow.analysis.anonymize import anonymized, filter_without_names, without_names
from fallow.analysis.capacity import check_capacity
from fallow.analysis.gaps import left_out_of_record
from fallow.analysis.limits import measure_limits
from fallow.analysis.shares import by_outcome, by_owner, measure_lost
from fallow.analysis.use import measure_use
from fallow.analysis.waits import measure_waits
from fallow.api.inputs import Sources, read_history, scope_of
from fallow.demo.cluster import generate_history
from fallow.model.cluster import Resource
from fallow.model.files import replacing
from fallow.model.history import History
from fallow.model.jobs import has
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.progress import report_progress
from fallow.model.scope import Scope
from fallow.recommend.study import Study
from fallow.recommend.verdict import Comparison, compare
from fallow.replay.policies import Policy
from fallow.replay.problem import NotReplayableError, prepare
from fallow.report.page import render_page


def study_cluster(
    sources: Sources = None,
    *,
    baseline: Policy | str | None = None,
    cluster: ClusterOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    resource: Resource | None = None,
    anonymize: bool = False,
    now: datetime | None = None,
) -> Study:
    """Where the hours and the waiting went, and which change to `baseline` would help.

    The default baseline is the closest model of the site's scheduler that Fallow has.
    """
    policy = Policy.named(baseline) if isinstance(baseline, str) else baseline or Policy()
    where = where or Filter()
    history = read_history(sources, reading, where, now)
    return _study(history, scope_of(history, cluster, where, resource), where, policy, anonymize=anonymize)


def study_demo(seed: int = 1) -> Study:
    """The same for a generated cluster."""
    history = generate_history(seed)
    return _study(history, scope_of(history, None, Filter()), Filter(), Policy(), anonymize=False)


def write_report(result: Study, out: Path | str) -> None:
    """Write the study as one HTML file that opens offline."""
    page = render_page(result)
    with replacing(Path(out)) as stream:
        stream.write(page.encode(errors="backslashreplace"))


def _study(history: History, scope: Scope, where: Filter, policy: Policy, *, anonymize: bool) -> Study:
    scope = anonymized(scope) if anonymize else scope
    report_progress("Measuring use and waits")
    check = check_capacity(scope)
    comparison, replay_notices = _comparison(scope, policy, contradicted=check.contradicted)
    notices = tuple(dict.fromkeys([*check.warnings, *scope.notices, *left_out_of_record(scope), *replay_notices]))
    other: Resource = "cpus" if scope.resource == "gpus" else "gpus"
    has_other = scope.cluster is not None and scope.cluster.total(other) and has(scope.jobs, other)
    selected = scope.jobs.filter("selected")
    return Study(
        sources=() if anonymize else tuple(Path(source).name or source for source in history.sources),
        filter=filter_without_names(where, scope) if anonymize else where,
        traits=scope.traits,
        covers=tuple((datetime.fromtimestamp(a, UTC), datetime.fromtimestamp(b, UTC)) for a, b in scope.covers),
        jobs=selected.height,
        users=selected["user"].drop_nulls().n_unique() or None,
        resource=scope.resource,
        cluster_origin=scope.cluster.origin if scope.cluster else None,
        use=measure_use(scope, scope.resource),
        other_use=measure_use(scope, other) if has_other else None,
        waits=measure_waits(scope),
        limits=measure_limits(scope),
        by_outcome=by_outcome(scope),
        lost=measure_lost(scope),
        by_user=by_owner(scope, "user"),
        by_account=by_owner(scope, "account"),
        comparison=comparison,
        notices=tuple(map(without_names, notices)) if anonymize else notices,
    )


def _comparison(scope: Scope, policy: Policy, *, contradicted: bool) -> tuple[Comparison | None, list[Notice]]:
    try:
        problem = prepare(scope.jobs, scope.cluster, policy.placement)
    except NotReplayableError as error:
        return None, [*error.notices, Notice("note", f"Nothing was replayed: {error.reason}.")]
    comparison = compare(problem, policy, scope, contradicted=contradicted)
    scenarios = (comparison.baseline, *comparison.scenarios)
    return comparison, [*problem.notices, *(notice for scenario in scenarios for notice in scenario.notices)]
