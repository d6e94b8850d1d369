"""What a log lacks, what that costs, and how to get it."""

import polars as pl

from fallow.analysis.cluster.hours_by_owner import records_time_outs
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.jobs.coverage import seconds_in
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import RAN, SUSPENDED, UNFINISHED, has
from fallow.model.notices import Notice
from fallow.model.units import counted
from fallow.slurm.sacct import SAVE_COMMAND


def missing_columns(jobs: pl.DataFrame) -> list[Notice]:
    """A notice that names the columns that the log lacks, and the command that supplies them."""
    nothing_started = jobs["state"].is_in(["PENDING", "CANCELLED"]).fill_null(False).all()
    essential = {
        "Submit": not has(jobs, "submit"),
        "Start": not has(jobs, "start") and not nothing_started,
        "End or Elapsed": not has(jobs, "run_s") and not nothing_started,
        "AllocTRES": not (has(jobs, "gpus") or has(jobs, "cpus") or has(jobs, "nodes")),
    }
    columns = {"User": "user", "State": "state", "Timelimit": "time_limit_s"}
    useful = {name: not has(jobs, column) for name, column in columns.items()}
    if has(jobs, "job_id_raw"):
        useful |= {"Eligible": not has(jobs, "eligible") and not nothing_started, "AllocTRES": not has(jobs, "gpus")}
    absent = dict.fromkeys(name for name, is_absent in (*essential.items(), *useful.items()) if is_absent)
    if not absent:
        return []
    text = f"The log has no values for {', '.join(absent)}. On Slurm, this command supplies them: `{SAVE_COMMAND}`"
    return [Notice("warning" if any(essential.values()) else "note", text)]


def left_out_of_record(scope: Scope) -> list[Notice]:
    """Notes on the jobs and causes that the measured figures do not cover."""
    jobs = scope.jobs.filter("selected")
    noun = RESOURCE_NOUNS[scope.resource]
    shards_count = scope.cluster is not None and scope.cluster.shards_per_gpu is not None
    uncounted_shards = (pl.col("shards") > 0) & (not shards_count)
    never_started = ~RAN & pl.col("start").is_null()
    kinds = {
        "still waited when the log was taken, and no wait is counted for them": UNFINISHED & never_started,
        "ended without starting, and no wait is counted for them": ~UNFINISHED & never_started,
        "still ran when the log was taken, and count with the time they had run": UNFINISHED & RAN,
        f"ran with no known size, and add no {noun}-hours": RAN & scope.size.is_null(),
        "were suspended for a time that the log does not place, and show as running from their start": SUSPENDED,
        "used MIG slices, which count as their share of a GPU's compute slices": pl.col("mig_slices") > 0,
        "used GPU shards, which count only if the cluster's description has them": uncounted_shards,
    }
    texts = [
        f"{counted(count, 'job')} {what}."
        for what, is_such in kinds.items()
        if has(jobs, "run_s") and (count := jobs.select(is_such.sum()).item())
    ]
    if has(jobs, "run_s") and has(jobs, "submit") and not has(jobs, "start"):
        texts.append("With no start times, use over time assumes that each job started as it was submitted.")
    if has(jobs, "start") and has(jobs, "submit") and not has(jobs, "eligible"):
        texts.append("With no eligible times, waits count from submission and include holds and dependencies.")
    if has(jobs, "time_limit_s") and has(jobs, "run_s") and not records_time_outs(scope.jobs):
        rule = "Jobs that reached their limit, or failed just short of it, count as such."
        texts.append(f"The log marks no time-outs. {rule}")
    if scope.period and any(
        held.flags is None and seconds_in(scope.covers, (held.start, held.end)) for held in scope.reservations
    ):
        texts.append(
            "Some reservations are on record without their flags and nodes. They count as reserved, even if they were "
            "for maintenance, and as the same share of all hardware as of the CPUs. `fallow collect` saves both."
        )
    if not scope.knows_outages:
        texts.append("No down time is on record, so broken nodes count as idle. `fallow collect` saves down time.")
    elif scope.outages.height and not (
        scope.cluster and {node.name for node in scope.cluster.nodes} & set(scope.outages["node"])
    ):
        texts.append("Down time is on record, but not for any node that the cluster's description names.")
    return [Notice("note", text) for text in texts]
