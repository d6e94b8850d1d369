"""fallow job"""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fallow.cli.common.options import ClusterName, FormatOption, OutputFormat, Sources, Store, with_store
from fallow.cli.common.portal import from_portal, print_answer
from fallow.cli.common.printing import print_notices, print_record
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, ReadOptions
from fallow.slurm.ids import ONE_JOB
from fallow.system.files import check_writable, write_text


def job(
    job_id: Annotated[
        str, Argument(metavar="ID", help="A job, or a recording of `watch`, or a GPU log.", show_default=False)
    ],
    sources: Sources = None,
    *,
    store: Store = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with a timeline.")] = None,
    run: Annotated[int | None, Option(metavar="N", help="Which run of a requeued job. Default: the last.")] = None,
    cluster_name: ClusterName = None,
    form: FormatOption = OutputFormat.TABLE,
    described: ClusterOptions,
    reading: ReadOptions,
) -> None:
    """Say how well one job used its GPUs, why, and what to ask for next time."""
    if out:
        check_writable(out, inputs=[job_id, *(sources or []), described.file])
    asked = {"job_id": job_id.strip(), "run": run, "cluster": cluster_name, "form": form, "page": bool(out)}
    is_of_store = re.fullmatch(ONE_JOB, job_id.strip()) and described == ClusterOptions()
    if is_of_store and (answer := from_portal("job", with_store(sources, store), **asked)):
        print_answer(answer)
        if out:
            write_text(out, answer.pages["job"])
            print_notices(Notice("note", f"The page is in {out}"))
        return
    from fallow.api.job import study_job, write_job_page
    from fallow.report.job.profile import profile_record
    from fallow.report.job.study import finding_table, job_summary

    study = study_job(
        job_id,
        with_store(sources, store),
        run=run,
        detail=out is not None,
        cluster=described,
        cluster_name=cluster_name,
        reading=reading,
    )
    if out:
        write_job_page(study, out)
    print_notices(*study.notices)
    text = job_summary(study) + (f"\nThe page is in {out}\n" if out else "")
    print_record(profile_record(study), form, text, finding_table(study))
