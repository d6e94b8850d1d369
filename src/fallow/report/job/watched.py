"""A watched command's summary, for the terminal and as a page."""

import shlex

from fallow.analysis.job.sbatch_advice import header_text
from fallow.analysis.job.watched import Watched
from fallow.model.units import counted
from fallow.report.job.profile import (
    finding_texts,
    gpu_lines,
    host_lines,
    no_findings,
    profile_page,
    sparkline_width,
    verdict_lines,
)
from fallow.report.job.stalls import phase_rows, place_tables
from fallow.report.render.figures import duration
from fallow.report.render.page import fragment
from fallow.system.text import printable


def watched_summary(watched: Watched) -> str:
    lines = ["", f"fallow watch: {_shortened(command_line(watched), 2 * sparkline_width())}", outcome(watched)]
    lines += gpu_lines(watched) or ["", no_gpu(watched)]
    lines += ["", "Host" + (", all tasks" if watched.tasks > 1 else ""), *host_lines(watched)]
    if watched.gpus.height or watched.findings or watched.phases.height:
        lines += verdict_lines(
            watched, no_findings(watched) if watched.gpus.height else "" if watched.findings else "None."
        )
    if watched.stalls and watched.stalls.header:
        lines += ["", "For the next run", *(f"  {line}" for line in header_text(watched.stalls.header).splitlines())]
    return "\n".join(lines) + "\n"


def watched_page(watched: Watched) -> str:
    remark = no_findings(watched) if watched.gpus.height else no_gpu(watched)
    return profile_page("watched.html", watched, command=command_line(watched), outcome=outcome(watched), remark=remark)


def watched_fragment(watched: Watched) -> str:
    """HTML for a notebook's cell: no scripts, and the notebook's own style."""
    charts = [*(gpu_lines(watched) or ["", no_gpu(watched)]), "", "Host", *host_lines(watched)]
    return fragment(
        "notebook.html",
        outcome=outcome(watched),
        charts="\n".join(charts[1:]),
        findings=finding_texts(watched),
        remark=no_findings(watched) if watched.gpus.height else "",
        places=place_tables(watched),
        phases=phase_rows(watched),
        notices=watched.notices,
    )


def command_line(watched: Watched) -> str:
    return printable(shlex.join(watched.command))


def outcome(watched: Watched) -> str:
    ending = f"Exit status {watched.exit_status} after" if watched.exit_status is not None else "Recorded for"
    ending = "Still running after" if watched.is_running else ending
    ending = f"Ended by {watched.signal} after" if watched.signal else ending
    place = printable(watched.nodes[0]) if len(watched.nodes) == 1 else counted(len(watched.nodes), "node")
    job = f", in job {watched.job_id}" if watched.job_id else ""
    tasks = f", as {watched.tasks} tasks" if watched.tasks > 1 else ""
    lasted = f"{watched.run_s:.1f} s" if (watched.run_s or 0) < 10 else duration(watched.run_s)
    return f"{ending} {lasted} on {place}{job}{tasks}. All figures are measured."


def no_gpu(watched: Watched) -> str:
    if watched.gpus_in_sight:
        return f"The command was not seen on any of the {counted(watched.gpus_in_sight, 'GPU')} here."
    return "No GPU was found, so only CPU and memory were measured. See: fallow doctor"


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
