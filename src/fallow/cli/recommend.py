"""fallow recommend"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import Baseline, FormatOption, InputArguments, OutputFormat, Textbook, seconds
from fallow.cli.common.printing import print_notices, print_record
from fallow.model.options import WorkerOptions

_Folder = Annotated[Path, Option(metavar="DIR", help="The folder for the note and Slurm's files.")]


def recommend(
    *,
    out: _Folder = Path("fallow-advice"),
    baseline: Baseline = None,
    budget: Annotated[str, Option(metavar="DURATION", help="How long the search may take.")] = "10m",
    refresh: Annotated[str, Option(metavar="DURATION", help="How often `fallow predict` will run.")] = "1h",
    allow_policy_change: Annotated[
        bool,
        Option(
            "--allow-policy-change",
            help="Let a change of priorities win, and write the steps that are the site's decision.",
        ),
    ] = False,
    textbook: Textbook = False,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
    workers: WorkerOptions,
) -> None:
    """Search for the changes that help most, make a plan of them, and write their configuration."""
    from fallow.api.folders import check_folder
    from fallow.api.recommend import recommend_changes, write_recommendation
    from fallow.report.scenarios.folder import DATA, NOTE, SHARING, recommendation_record
    from fallow.report.scenarios.ranking import ranking, scenario_table

    budget_s, refresh_s = seconds(budget, "--budget"), round(seconds(refresh, "--refresh"))
    check_folder(out, DATA, "recommend")
    result = recommend_changes(
        **inputs,
        baseline=baseline,
        budget_s=budget_s,
        refresh_s=refresh_s,
        allow_policy_change=allow_policy_change,
        textbook=textbook,
        workers=workers,
    )
    write_recommendation(result, out)
    print_notices(*result.notices)
    where_to = f"How to apply it, its risks and how to undo it are in {out / NOTE}\n" if result.configuration else ""
    where_to += f"How to share GPUs, and what shards do not isolate, is in {out / SHARING}\n" if result.shards else ""
    where_to += f"Each step and each scenario has a folder of its own in {out}\n" if result.folders else ""
    print_record(recommendation_record(result), form, ranking(result) + where_to, scenario_table(result.comparison))
