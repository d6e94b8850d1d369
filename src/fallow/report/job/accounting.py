"""Slurm's own account of a job's efficiency, by the definitions of seff."""

from typing import Any

from fallow.model.units import counted, slurm_duration
from fallow.report.render.figures import size


def accounting_rows(job: dict[str, Any] | None) -> list[tuple[str, str]]:
    """Labels and texts for a row of the job table. There are none unless the log has the job's steps."""
    if not job or not job["run_s"] or (job["cpu_time_s"] is None and job["step_memory_mib"] is None):
        return []
    nodes, rows = job["nodes"] or 1, []
    if job["cpu_time_s"] is not None and job["cpus"]:
        held_s = job["cpus"] * job["run_s"]
        cpus = counted(job["cpus"], "CPU") + f" on {nodes} nodes" * (nodes > 1)
        of = f"{slurm_duration(held_s)} ({cpus} for {slurm_duration(job['run_s'])})"
        rows.append(
            ("CPU time", f"{slurm_duration(job['cpu_time_s'])}: {100 * job['cpu_time_s'] / held_s:.2f}% of {of}")
        )
    if job["step_memory_mib"] is not None:
        each = f" ({size(job['mem_mib'] / nodes)} on each node)" if nodes > 1 and job["mem_mib"] else ""
        share = f": {job['memory_efficiency_pct']:.2f}% of {size(job['mem_mib'])}{each}" if job["mem_mib"] else ""
        rows.append(("Memory", size(job["step_memory_mib"]) + share))
    if (job["largest_task_pct"] or 0) > 100:
        rows.append(("Tasks", f"the largest took {job['largest_task_pct']:.0f}% of their mean memory"))
    if job["state"] != "COMPLETED":
        rows.append(("Caution", "Slurm can miss the CPU time of processes that were killed"))
    return rows
