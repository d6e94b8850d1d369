"""fallow report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from fallow.cli.common.options import Baseline, Format, FormatOption, Page, Sources, Store, moment, with_store
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.system.files import check_writable

if TYPE_CHECKING:
    from fallow.report.cluster.study import Study


def report(
    sources: Sources = None,
    *,
    out: Page = Path("fallow-report.html"),
    store: Store = None,
    baseline: Baseline = None,
    compare: Annotated[
        str | None, Option(metavar="TIME", help="Say whether a change made at this time delivered.")
    ] = None,
    resource: Annotated[
        Literal["gpus", "cpus", "nodes"] | None, Option(help="What to count use in. Default: GPUs, if jobs use them.")
    ] = None,
    anonymize: Annotated[
        bool, Option("--anonymize", help="Replace or leave out every name of the site's own.")
    ] = False,
    form: FormatOption = Format.TABLE,
    described: ClusterOptions,
    slurm: SlurmOptions,
    where: Filter,
    reading: ReadOptions,
    workers: WorkerOptions,
) -> None:
    """Write a page on where the hours and the waiting went, and which scheduling change would help."""
    from fallow.api.report import study_cluster

    check_writable(out, inputs=[*(sources or []), described.file, *slurm.files])
    result = study_cluster(
        with_store(sources, store),
        baseline=baseline,
        compare=moment(compare, reading.timezone),
        cluster=described,
        slurm=slurm,
        where=where,
        reading=reading,
        workers=workers,
        resource=resource,
        anonymize=anonymize,
    )
    publish(result, out, form)


def publish(result: "Study", out: Path, form: Format) -> None:
    from fallow.api.report import write_report
    from fallow.cli.common.printing import print_notices, print_record
    from fallow.report.render.output import as_record
    from fallow.report.render.terminal import study_summary
    from fallow.report.scenarios.ranking import scenario_table

    write_report(result, out)
    print_notices(notice for notice in result.notices if notice.level == "warning")
    text = f"{study_summary(result)}The full report is in {out}\n"
    print_record(as_record(result), form, text, scenario_table(result.comparison))
