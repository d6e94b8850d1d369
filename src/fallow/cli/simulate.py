"""fallow simulate"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, InputArguments, OutputFormat, input_files, percentage, seconds
from fallow.cli.common.printing import print_notices, print_record
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.errors import InputError
from fallow.model.units import counted
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.api.simulate import Simulation

_in_parts = partial(Option, rich_help_panel="Changing the policy's parts")
_in_sharing = partial(Option, rich_help_panel="Sharing GPUs, with --policy slurm")


def simulate(
    *,
    policy: Annotated[str, Option(metavar="POLICY", help="slurm, fcfs, easy, conservative or easy++.")] = "easy",
    schedule: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write job_id,submit,start,end in Unix seconds.")
    ] = None,
    order: Annotated[str | None, _in_parts(metavar="NAME", help="arrival or smallest-first.")] = None,
    ageing: Annotated[
        str | None, _in_parts(metavar="DURATION", help="The most that smallest-first sets a job back. Default: 1d.")
    ] = None,
    estimate: Annotated[str | None, _in_parts(metavar="NAME", help="limit, last-two or exact.")] = None,
    placement: Annotated[
        str | None, _in_parts(metavar="NAME", help="first-fit, best-fit, spread, or pool to ignore nodes.")
    ] = None,
    backfill_depth: Annotated[
        int | None, _in_parts(metavar="N", help="Jobs that conservative plans for. Default: 500.")
    ] = None,
    share: Annotated[
        str | None,
        _in_sharing(metavar="HOW", help="shards, mps, or mig7, mig4, mig3 or mig2 for that many instances on a GPU."),
    ] = None,
    share_nodes_pct: Annotated[
        str | None, _in_sharing(metavar="PERCENT", help="The share of each kind of node to share. Default: 100.")
    ] = None,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
) -> None:
    """Replay a log under one scheduling policy."""
    from fallow.api.simulate import simulate_policy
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
    if schedule:
        check_writable(schedule, input_files(inputs))
    result = simulate_policy(**inputs, policy=chosen, share=plan)
    if schedule:
        write_text(schedule, frame_csv(result.schedule))
    print_notices(*result.notices)
    print_record({"name": chosen.name, **as_record(result, without=("schedule",))}, form, _summary(result))


def _summary(result: "Simulation") -> str:
    from fallow.recommend.evaluation.caveats import divergence_text, fit_figures
    from fallow.report.render.figures import duration, number, percent
    from fallow.report.render.terminal import labelled, wrapped
    from fallow.report.scenarios.sharing import effect_rows
    from fallow.system.text import printable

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
    if lost := result.preemptions:
        hours = f"{RESOURCE_NOUNS[result.resource]}-hours"
        rows.append(("Preempted runs", f"{lost.runs:,}, which lost {number(lost.lost_hours)} {hours}"))
        rows.append(
            ("Preempted in the log", f"{lost.recorded_runs:,}, which lost {number(lost.recorded_lost_hours)} {hours}")
        )
    if fit := result.fit:
        rows.append(("Fit" + (" in the later half" if fit.since else ""), f"{fit.grade}: {fit_figures(fit)}"))
        partitions = [] if fit.by_partition is None else fit.by_partition.drop_nulls("grade").head(8).rows()
        for name, _, recorded_s, replayed_s, grade in partitions:
            figures = f"a mean wait of {duration(replayed_s)}, where the log has {duration(recorded_s)}"
            rows.append((f"  in {printable(name)}", f"{grade}: {figures}"))
        rows += [("Fit in the earlier half", fit.earlier_grade)] if fit.earlier_grade else []
    rows += effect_rows(result.sharing) if result.sharing else []
    how = "as one pool" if result.pooled else "node by node"
    title = f"{result.policy.name}: {counted(stats.jobs, 'job')} on {size}, {how}  [{result.basis}]"
    why = f"\n{wrapped(divergence_text(fit), '  ')}\n" if fit and fit.divergence else ""
    return f"{title}\n\n{labelled(rows)}{why}"
