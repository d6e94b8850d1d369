"""One job's study, for the terminal and as a page."""

from dataclasses import astuple, fields

import polars as pl

from fallow.analysis.findings.rules import Finding
from fallow.analysis.job.study import JobStudy
from fallow.model.units import counted
from fallow.report.cluster.work import source_names
from fallow.report.job.accounting import accounting_rows
from fallow.report.job.profile import gpu_lines, gpu_time, host_lines, no_findings, profile_page, verdict_lines
from fallow.report.mpi.stored import launch_sentences
from fallow.report.render.figures import BANNERS, duration, percent, size
from fallow.report.render.page import PortalParts
from fallow.report.render.terminal import wrapped
from fallow.system.text import printable


def job_summary(study: JobStudy) -> str:
    lines = [wrapped(BANNERS[trait]) for trait in study.traits & {"generated"}]
    lines += [title(study), *(wrapped(text) for text in (circumstances(study), measurement(study)) if text)]
    lines += gpu_lines(study) or _accounted_lines(study)
    if study.cpu_cores is not None or study.host_memory_peak_mib:
        lines += ["", "Host", *host_lines(study)]
    if accounted := accounting_rows(study.job):
        lines += ["", "Slurm's accounting", *(wrapped(text, f"  {label:<12}", " " * 14) for label, text in accounted)]
    if study.mpi:
        lines += ["", "MPI", *(wrapped(text, "  ") for text in launch_sentences(study.mpi))]
    if study.run_s is not None:
        lines += verdict_lines(study, remark(study))
        lines += ["", "For a job like this one", *(f"  {line}" for line in study.sbatch.splitlines())]
    return "\n".join(lines) + "\n"


def job_page(study: JobStudy, portal: PortalParts | None = None) -> str:
    texts = {"title": title(study), "circumstances": circumstances(study), "measurement": measurement(study)}
    banners = [BANNERS[trait] for trait in study.traits & {"generated"}]
    launches = launch_sentences(study.mpi) if study.mpi else []
    basis = "generated" if banners else "measured"
    return profile_page(
        "job.html",
        study,
        basis,
        portal,
        banners=banners,
        accounted=accounting_rows(study.job),
        remark=remark(study),
        launches=launches,
        **texts,
    )


def finding_table(study: JobStudy) -> pl.DataFrame:
    rows = [(study.job_id, *astuple(found)) for found in study.findings]
    return pl.DataFrame(rows, ["job_id", *(field.name for field in fields(Finding))], orient="row")


def title(study: JobStudy) -> str:
    name = study.facts["name"]
    return printable(
        (f"Job {study.job_id}" if study.job_id else "A recorded run") + (f": {name[:200]}" if name else "")
    )


def circumstances(study: JobStudy) -> str:
    facts = study.facts
    job = study.job or {}
    code = f" (exit code {job['exit_code']})" if job.get("exit_code") not in (None, "0:0", "0") else ""
    parts = [
        facts["user"],
        facts["account"],
        job.get("cluster") and f"cluster {job['cluster']}",
        job.get("state") and job["state"] + code,
    ]
    if study.start:
        parts.append(f"from {study.start:%Y-%m-%d %H:%M} UTC")
    if study.run_s is not None:
        limit = f" of {duration(facts['time_limit_s'])}" if facts["time_limit_s"] else ""
        parts.append(f"ran {duration(study.run_s)}{' so far' * study.is_running}{limit}")
    nodes = study.nodes[0] if len(study.nodes) == 1 else counted(len(study.nodes), "node") if study.nodes else ""
    gpus = counted(facts["gpus"], "GPU") if facts["gpus"] else ""
    parts.append(" on ".join(text for text in (gpus, facts["node_list"] or nodes) if text))
    return printable(" · ".join(str(part) for part in parts if part))


def measurement(study: JobStudy) -> str:
    if study.run_s is None:
        return "It has not run."
    if not study.measured_by:
        return ""
    share = f"{percent(study.measured_pct)} of {gpu_time(study.gpu_hours or 0)}"
    text = f"Measured by {source_names(study.measured_by)}, for {share}."
    if study.wasted_gpu_hours is not None:
        text += f" Idle, or busy with few SMs working: {gpu_time(study.wasted_gpu_hours)}."
    return text


def remark(study: JobStudy) -> str:
    facts = study.facts
    if study.run_s is None:
        return "" if study.findings else "None."
    if not (facts["gpus"] or facts["shards"] or facts["mig_slices"] or study.gpus.height):
        if facts["cpu_cores"] is None:
            return "Not enough data on its CPUs: Slurm gives their use once a job has ended, and not with sacct -X."
        return "" if study.findings else "None."
    if not study.measured_by:
        return "Not enough data on its GPUs: nothing measured them. Next time, run it under `fallow watch`."
    if study.measured_by == "slurm" and study.enough_data:
        return "Slurm keeps only the highest readings, so there is not enough data for most rules."
    return no_findings(study)


def _accounted_lines(study: JobStudy) -> list[str]:
    of = f" of {size(study.gpu_memory_total_mib)}" if study.gpu_memory_total_mib else ""
    peak = study.facts["gpu_busy_peak_pct"]
    rows = [("Busy time", percent(study.busy_pct))] if study.busy_pct is not None else []
    rows += [("Busy time", f"peak {percent(peak)}")] if peak is not None and not rows else []
    rows += [("Memory", f"peak {size(study.gpu_memory_peak_mib)}{of}")] if study.gpu_memory_peak_mib is not None else []
    return ["", "GPUs", *(f"  {label:<12}{text}" for label, text in rows)] if rows and study.measured_by else []
