"""fallow job"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Argument, Option

from fallow.cli.common.options import ClusterName, FormatOption, OutputFormat, Sources, Store, with_store
from fallow.cli.common.portal import Answer, from_portal, print_answer
from fallow.cli.common.printing import print_notices, print_record, print_result
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, ReadOptions
from fallow.slurm.ids import ONE_JOB
from fallow.system.files import check_writable, write_text
from fallow.system.shell import storable

if TYPE_CHECKING:
    from fallow.analysis.job.study import JobStudy


def job(
    job_id: Annotated[
        str, Argument(metavar="ID", help="A job, or a recording of `watch`, or a GPU log.", show_default=False)
    ],
    sources: Sources = None,
    *,
    store: Store = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with a timeline.")] = None,
    run: Annotated[int | None, Option(metavar="N", help="Which run of a requeued job. Default: the last.")] = None,
    against: Annotated[
        str | None, Option(metavar="ID", help="Compare with this job, recording or GPU log: what changed since?")
    ] = None,
    cluster_name: ClusterName = None,
    form: FormatOption = OutputFormat.TABLE,
    described: ClusterOptions,
    reading: ReadOptions,
) -> None:
    """Say how well one job used its GPUs, why, and what to ask for next time."""
    if out:
        check_writable(out, inputs=[job_id, against, *(sources or []), described.file])
    finder = _Finder(with_store(sources, store), cluster_name, described, reading)
    if against is not None:
        _compare(finder, job_id, run, against, out, form)
        return
    if answer := finder.from_portal(job_id, run, form, page=bool(out)):
        print_answer(answer)
        if out:
            write_text(out, answer.pages["job"])
            print_notices(Notice("note", f"The page is in {out}"))
        return
    from fallow.api.job import write_job_page
    from fallow.report.job.profile import profile_record
    from fallow.report.job.study import finding_table, job_summary

    study = finder.study(job_id, run, detail=out is not None)
    if out:
        write_job_page(study, out)
    print_notices(*study.notices)
    text = job_summary(study) + (f"\nThe page is in {out}\n" if out else "")
    print_record(profile_record(study), form, text, finding_table(study))


@dataclass(frozen=True)
class _Finder:
    """Where the command looks for a job."""

    sources: list[str] | None
    cluster_name: str | None
    described: ClusterOptions
    reading: ReadOptions

    def from_portal(self, job_id: str, run: int | None, form: OutputFormat, *, page: bool = False) -> Answer | None:
        if not _is_id(job_id) or self.described != ClusterOptions():
            return None
        asked = {"job_id": job_id.strip(), "run": run, "cluster": self.cluster_name, "form": form, "page": page}
        return from_portal("job", self.sources, **asked)

    def study(self, job_id: str, run: int | None, *, detail: bool = False) -> "JobStudy":
        from fallow.api.job import study_job

        where: dict[str, Any] = {"cluster": self.described, "cluster_name": self.cluster_name, "reading": self.reading}
        return study_job(job_id, self.sources, run=run, detail=detail, **where)

    def record(self, job_id: str, run: int | None) -> dict[str, Any]:
        from fallow.report.job.profile import profile_record

        if answer := self.from_portal(job_id, run, OutputFormat.JSON):
            return msgspec.json.decode(answer.output, type=dict[str, Any])
        return profile_record(self.study(job_id, run))


def _compare(finder: _Finder, job_id: str, run: int | None, against: str, out: Path | None, form: OutputFormat) -> None:
    from fallow.analysis.job.against import compare_runs
    from fallow.api.job import write_job_page
    from fallow.report.job.against import against_summary

    # Where a job is compared with a file, the sources are the job's.
    of_file = replace(finder, sources=None) if _is_id(job_id) or _is_id(against) else finder
    one, other = ((finder if _is_id(name) else of_file).record(name, n) for name, n in ((job_id, run), (against, None)))
    names = [f"Job {name.strip()}" if _is_id(name) else storable(name) for name in (job_id, against)]
    found = compare_runs(one, other, (names[0] + (f", run {run}" if run else ""), names[1]))
    if out:
        write_job_page(found, out)
    print_result(found, form, against_summary(found) + (f"\nThe page is in {out}\n" if out else ""), found.figures)


def _is_id(word: str) -> bool:
    return bool(re.fullmatch(ONE_JOB, word.strip()))
