"""A snapshot of the GPUs and the queue, for the terminal."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, get_args

import polars as pl

from fallow.model.units import counted
from fallow.present.gpus import IN_USE_MIB, GpuNow, Status
from fallow.present.snapshot import JobNow, Snapshot
from fallow.report.render.figures import UNKNOWN, duration, percent, size
from fallow.report.render.output import as_record, frame_csv, record_json
from fallow.report.render.terminal import text_table, wrapped
from fallow.slurm.hostlist import fold_hosts
from fallow.system.text import printable

_MOST_ROWS, _LONGEST_NAME = 15, 20
_HEADINGS = {"idle": "held, idle", "held": "held, unmeasured"}


def top_view(found: Snapshot, form: str, user: str, *, is_chosen: bool) -> str:
    """The snapshot as a `table`, `json` or `csv`."""
    if form == "table":
        return _top_lines(found, user, is_chosen=is_chosen)
    return record_json(snapshot_record(found)) if form == "json" else frame_csv(_gpu_frame(found))


def snapshot_record(found: Snapshot) -> dict[str, Any]:
    """The encoder takes the long lists as they are, which is many times as fast as making them plain."""
    return as_record(found, without=("gpus", "jobs")) | {"gpus": found.gpus, "jobs": found.jobs}


def _top_lines(found: Snapshot, user: str, *, is_chosen: bool) -> str:
    """`user` is who looks. Chosen jobs are listed with their GPUs, or else that user's jobs and the idle GPUs."""
    title = f"{found.time:%Y-%m-%d %H:%M:%S} UTC"
    if found.running_jobs is not None:
        title += f"   {counted(found.running_jobs, 'job')} running, {found.waiting_jobs:,} waiting"
    parts = [title + "\n", *(wrapped(printable(str(notice))) + "\n" for notice in found.notices)]
    if found.of == "machine":
        return "\n".join(
            [*parts, *_section("This machine's GPUs", [_gpu(gpu, is_local=True) for gpu in found.gpus], 99)]
        )
    parts += _section("GPUs", _types(found))
    jobs = [_job(job, found.time) for job in found.jobs if is_chosen or job.user == user]
    parts += _section("Jobs" if is_chosen else "Your jobs", jobs)
    if is_chosen:
        parts += _section("Their GPUs", list(map(_gpu, found.gpus)))
        parts += [wrapped(why) + "\n" for why in [why_idle(found)] if why]
        return "\n".join(parts if jobs or found.gpus else [*parts, "No such job is running or waiting.\n"])
    idle = sorted((gpu for gpu in found.gpus if gpu.status == "idle"), key=lambda gpu: -(gpu.idle_s or 0))
    parts += _section("Held but idle, longest first", list(map(_gpu, idle)))
    for status in ("silent", "down"):
        if nodes := dict.fromkeys(gpu.node for gpu in found.gpus if gpu.status == status):
            parts.append(wrapped(printable(f"With {status} GPUs: {fold_hosts(nodes)}")) + "\n")
    return "\n".join(parts)


def why_idle(found: Snapshot) -> str:
    """What a snapshot of one job says of its idle GPUs, and what to do. Nothing if none is idle."""
    gpus, running = found.gpus, [job for job in found.jobs if job.nodes]
    if running[1:] or not (idle := [gpu for gpu in gpus if gpu.status == "idle"]):
        return ""
    memory_mib, held = max(gpu.memory_used_mib or 0 for gpu in idle), max([len(gpus), *(job.gpus for job in running)])
    which = "Its GPU has" if held == 1 else f"{len(idle)} of its {held} GPUs ha{'ve' if idle[1:] else 's'}"
    seen = f"{which} run nothing for {duration(min(gpu.idle_s or 0 for gpu in idle))}."
    if any(gpu.status == "working" for gpu in gpus):
        return f"{seen} Others of its GPUs work. If that lasts, the program uses fewer GPUs than the job asked for."
    if len(idle) < held or not running:
        others = "The others are not measured" if running else "Slurm has not said whether it has others"
        return f"{seen} {others}, so the job may still be at work."
    if memory_mib >= IN_USE_MIB:
        return (
            f"{seen} A program still holds {size(memory_mib)} of GPU memory, so it is waiting for data or input, "
            "working on the CPU, or stuck. Look at its output, and cancel the job if the work is done."
        )
    if any(gpu.memory_used_mib is None or gpu.has_worked is None for gpu in idle):
        return f"{seen} Look at its output, and cancel the job if the work is done."
    if any(gpu.has_worked for gpu in idle):
        return (
            f"{seen} The program has ended or let go of its GPU memory, while the job goes on. "
            "Cancel the job if the work is done, and give what follows a job without GPUs."
        )
    return (
        f"{seen} No program holds GPU memory. The job may still be preparing, or its program cannot see the GPU, "
        "as with a build without CUDA."
    )


def _gpu_frame(found: Snapshot) -> pl.DataFrame:
    rows = [vars(gpu) | {"job_ids": ",".join(gpu.job_ids), "users": ",".join(gpu.users)} for gpu in found.gpus]
    return pl.DataFrame(rows, list(GpuNow.__dataclass_fields__), infer_schema_length=None)


def _section(heading: str, rows: Sequence[dict[str, str]], most: int = _MOST_ROWS) -> Iterator[str]:
    if rows:
        more = f"  ... and {len(rows) - most:,} more: see --format csv or json\n" if rows[most:] else ""
        yield f"{heading}\n{text_table(rows[:most])}{more}"


def _types(found: Snapshot) -> list[dict[str, str]]:
    shown = [
        name for name in get_args(Status) if name == "free" or any(getattr(own, name) for own in found.by_gpu_type)
    ]
    return [
        {"type": own.gpu_type or "gpu", "all": f"{own.gpus:,}"}
        | {_HEADINGS.get(name, name): f"{getattr(own, name):,}" for name in shown}
        for own in found.by_gpu_type
    ]


def _gpu(gpu: GpuNow, *, is_local: bool = False) -> dict[str, str]:
    index = UNKNOWN if gpu.index is None else str(gpu.index)
    where = {"GPU": index} if is_local else {"node": gpu.node, "GPU": index}
    status = gpu.status if gpu.idle_s is None else f"idle {duration(gpu.idle_s)}"
    more = {"busy": percent(gpu.busy_pct)} if is_local else {"job": ",".join(gpu.job_ids) or UNKNOWN}
    memory, users = size(gpu.memory_used_mib), ",".join(gpu.users) or UNKNOWN
    return where | {"type": gpu.gpu_type or "gpu", "status": status} | more | {"user": users, "memory": memory}


def _job(job: JobNow, now: datetime) -> dict[str, str]:
    use = f"{job.working_gpus} working" if job.working_gpus is not None else job.reason or UNKNOWN
    if job.idle_gpus:
        use = f"{job.idle_gpus} idle {duration(job.idle_s)}"
    return {
        "job": job.job_id,
        "name": job.name if len(job.name) <= _LONGEST_NAME else f"{job.name[: _LONGEST_NAME - 1]}…",
        "state": job.state.lower(),
        "for": duration(max(0, (now - job.since).total_seconds())) if job.since else UNKNOWN,
        "GPUs": str(job.gpus),
        "now": use,
    }
