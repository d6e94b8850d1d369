"""fallow whatif"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, InputArguments, OutputFormat
from fallow.cli.common.printing import print_notices, print_record
from fallow.model.options import WorkerOptions

_change = partial(Option, rich_help_panel="The changes, which are replayed together")
_Text = str | None
_Texts = list[str] | None


def whatif(
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for each scenario's note and files.")] = Path(
        "fallow-whatif"
    ),
    scenarios: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Several scenarios, to set side by side.")
    ] = None,
    new_config: Annotated[
        _Texts,
        _change(metavar="FILE", help="An edited slurm.conf, or listing of QOS or associations. May be repeated."),
    ] = None,
    add_gpus: Annotated[
        _Texts, _change(metavar="TYPE=N", help="More GPUs of a type, or with h100=-8 fewer. May be repeated.")
    ] = None,
    load_pct: Annotated[
        _Text, _change(metavar="PERCENT", help="20 for a fifth more load, or -20 for a fifth less.")
    ] = None,
    max_time: Annotated[_Text, _change(metavar="DURATION", help="A shorter MaxTime. Longer jobs are split.")] = None,
    restart_cost: Annotated[
        _Text, _change(metavar="DURATION", help="What each restart of a split job costs. Default: 10m.")
    ] = None,
    user_cap: Annotated[
        _Text, _change(metavar="N", help="The most GPUs that a user holds at once; without GPUs, CPUs.")
    ] = None,
    short_partition: Annotated[
        _Text, _change(metavar="DURATION", help="A partition for jobs with a limit up to this.")
    ] = None,
    short_nodes_pct: Annotated[
        _Text, _change(metavar="PERCENT", help="Its share of each kind of node. Default: 10.")
    ] = None,
    preemptible: Annotated[
        _Texts, _change(metavar="ACCOUNT", help="Put these accounts' jobs in a preemptible tier.")
    ] = None,
    backlog_pct: Annotated[
        _Text, _change(metavar="PERCENT", help="Feed that tier extra work, for this share of the cluster.")
    ] = None,
    cancel_idle: Annotated[
        _Text, _change(metavar="DURATION", help="End jobs whose GPUs have been idle for this long.")
    ] = None,
    right_size: Annotated[
        _Text, _change(metavar="USERS%", help="The share of users who follow Fallow's advice on requests.")
    ] = None,
    right_size_only: Annotated[
        _Texts, _change(metavar="WHAT", help="Some of time, gpus, cpus and memory. Default: all.")
    ] = None,
    share: Annotated[_Text, _change(metavar="HOW", help="Share GPUs by shards, mps, mig7, mig4, mig3 or mig2.")] = None,
    share_nodes_pct: Annotated[
        _Text, _change(metavar="PERCENT", help="The share of each kind of node to share. Default: 100.")
    ] = None,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
    workers: WorkerOptions,
) -> None:
    """Replay changes to the hardware, the rules or the jobs beside today, and write their configuration."""
    named = {name: value for name, value in locals().items() if value is not None and name not in _OTHERS}
    from fallow.api.folders import check_folder
    from fallow.api.whatif import try_changes, write_whatif
    from fallow.recommend.proposal import Proposal, read_proposals
    from fallow.report.scenarios.folder import WHAT_IF, whatif_record
    from fallow.report.scenarios.ranking import scenario_rows
    from fallow.report.scenarios.whatif import side_by_side

    proposals = [*(read_proposals(scenarios) if scenarios else ()), *([Proposal.from_options(named)] if named else ())]
    check_folder(out, WHAT_IF, "whatif")
    result = try_changes(**inputs, proposals=proposals, workers=workers)
    write_whatif(result, out)
    print_notices(*result.notices)
    rows = scenario_rows([result.baseline, *result.scenarios])
    print_record(whatif_record(result), form, side_by_side(result, out), rows)


_OTHERS = ("out", "scenarios", "form", "inputs", "workers")
