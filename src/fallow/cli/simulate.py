"""fallow simulate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fallow.cli.common.options import Format, FormatOption, Sources, Store, seconds, with_store
from fallow.cli.common.percentages import percentage
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.errors import InputError
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.units import counted
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.api.simulate import Simulation

_PARTS, _SHARING = "Changing the policy's parts", "Sharing GPUs, with --policy slurm"


def simulate(
    sources: Sources = None,
    *,
    store: Store = None,
    policy: Annotated[str, Option(metavar="POLICY", help="slurm, fcfs, easy, conservative or easy++.")] = "easy",
    schedule: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write job_id,submit,start,end in Unix seconds.")
    ] = None,
    order: Annotated[
        str | None, Option(metavar="NAME", help="arrival or smallest-first.", rich_help_panel=_PARTS)
    ] = None,
    ageing: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="The most that smallest-first sets a job back. Default: 1d.",
            rich_help_panel=_PARTS,
        ),
    ] = None,
    estimate: Annotated[
        str | None, Option(metavar="NAME", help="limit, last-two or exact.", rich_help_panel=_PARTS)
    ] = None,
    placement: Annotated[
        str | None,
        Option(metavar="NAME", help="first-fit, best-fit, spread, or pool to ignore nodes.", rich_help_panel=_PARTS),
    ] = None,
    backfill_depth: Annotated[
        int | None, Option(metavar="N", help="Jobs that conservative plans for. Default: 500.", rich_help_panel=_PARTS)
    ] = None,
    share: Annotated[
        str | None,
        Option(
            metavar="HOW",
            help="shards, mps, or mig7, mig4, mig3 or mig2 for that many instances on a card.",
            rich_help_panel=_SHARING,
        ),
    ] = None,
    share_nodes_pct: Annotated[
        str | None,
        Option(
            metavar="PERCENT", help="The share of each kind of node to share. Default: 100.", rich_help_panel=_SHARING
        ),
    ] = None,
    form: FormatOption = Format.TABLE,
    described: ClusterOptions,
    slurm: SlurmOptions,
    where: Filter,
    reading: ReadOptions,
) -> None:
    """Replay a log under one scheduling policy."""
    from fallow.api.simulate import simulate_policy
    from fallow.cli.common.printing import print_notices, print_record
    from fallow.replay.policies import Policy
    from fallow.replay.sharing.plan import SharingPlan
    from fallow.report.render.output import as_record, frame_csv

    ageing_s = round(seconds(ageing, "--ageing")) if ageing else None
    chosen = Policy.named(
        policy, order=order, estimate=estimate, placement=placement, ageing_s=ageing_s, backfill_depth=backfill_depth
    )
    if share_nodes_pct is not None and not share:
        raise InputError("--share-nodes-pct has no effect without --share.")
    nodes_pct = 100.0 if share_nodes_pct is None else percentage(share_nodes_pct, "--share-nodes-pct")
    if not nodes_pct.is_integer():
        raise InputError(f"--share-nodes-pct takes a whole number, not {share_nodes_pct!r}.")
    plan = SharingPlan.named(share, int(nodes_pct)) if share else None
    sources = with_store(sources, store)
    if schedule:
        check_writable(schedule, inputs=[*(sources or []), described.file, *slurm.files])
    result = simulate_policy(
        sources, policy=chosen, share=plan, cluster=described, slurm=slurm, where=where, reading=reading
    )
    if schedule:
        write_text(schedule, frame_csv(result.schedule))
    print_notices(result.notices)
    print_record({"name": chosen.name, **as_record(result, without=("schedule",))}, form, _summary(result))


def _summary(result: "Simulation") -> str:
    from fallow.recommend.evaluation.caveats import fit_figures
    from fallow.report.render.figures import duration, number, percent
    from fallow.report.render.terminal import labelled
    from fallow.report.scenarios.sharing import effect_rows

    stats = result.stats
    size = counted(result.capacity, RESOURCE_NOUNS[result.resource]) if result.capacity else "the cluster"
    rows = [
        ("Mean wait", duration(stats.mean_wait_s)),
        ("Median wait", duration(stats.median_wait_s)),
        ("99th-percentile wait", duration(stats.p99_wait_s)),
        ("Mean bounded slowdown", number(stats.mean_bounded_slowdown)),
        ("Use", percent(result.used_pct)),
        ("Mean wait in the log", duration(result.recorded_mean_wait_s)),
    ]
    if fit := result.fit:
        rows.append(("Fit" + (" in the later half" if fit.since else ""), f"{fit.grade}: {fit_figures(fit)}"))
    rows += effect_rows(result.sharing) if result.sharing else []
    how = "as one pool" if result.pooled else "node by node"
    return f"{result.policy.name}: {counted(stats.jobs, 'job')} on {size}, {how}  [{result.basis}]\n\n{labelled(rows)}"
