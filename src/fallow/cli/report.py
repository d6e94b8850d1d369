"""fallow report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from fallow.cli.common.options import (
    Anonymize,
    Baseline,
    FormatOption,
    InputArguments,
    OutputFormat,
    Page,
    Textbook,
    input_files,
    moment,
)
from fallow.cli.common.printing import print_result
from fallow.model.options import WorkerOptions
from fallow.system.files import check_writable

if TYPE_CHECKING:
    from fallow.report.cluster.study import Study


def report(
    *,
    out: Page = Path("fallow-report.html"),
    baseline: Baseline = None,
    compare: Annotated[
        str | None, Option(metavar="TIME", help="Say whether a change made at this time delivered.")
    ] = None,
    resource: Annotated[
        Literal["gpus", "cpus", "nodes"] | None, Option(help="What to count use in. Default: GPUs, if jobs use them.")
    ] = None,
    textbook: Textbook = False,
    anonymize: Anonymize = False,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
    workers: WorkerOptions,
) -> None:
    """Write a page on where the hours and the waiting went, and what would win them back."""
    from fallow.api.report import study_cluster

    check_writable(out, input_files(inputs))
    changed = moment(compare, inputs["reading"].timezone)
    result = study_cluster(
        **inputs,
        baseline=baseline,
        compare=changed,
        workers=workers,
        resource=resource,
        anonymize=anonymize,
        textbook=textbook,
    )
    publish(result, out, form)


def publish(result: "Study", out: Path, form: OutputFormat) -> None:
    from fallow.api.report import write_report
    from fallow.report.cluster.summary import study_summary
    from fallow.report.scenarios.ranking import scenario_table

    write_report(result, out)
    text = f"{study_summary(result)}The full report is in {out}\n"
    print_result(result, form, text, scenario_table(result.comparison), quiet=True)
