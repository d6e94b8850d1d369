"""What a run used of its request, what Fallow then advised, and when its GPUs were idle."""

import polars as pl

# The request that the run's #SBATCH advice names. Null where it advises no less.
ADVISED = ("advised_limit_s", "advised_nodes", "advised_gpus", "advised_node_cpus", "advised_node_mib")
# Times count from the run's start. All its GPUs were idle before `first_work_s`, in a pause, and from `idle_from_s`.
IDLE = ("first_work_s", "pause_at_s", "pause_s", "idle_from_s", "idle_for_s")
RUN_USE = pl.Schema(
    {
        **dict.fromkeys((*ADVISED, *IDLE, "used_gpus", "used_cpus", "used_node_mib"), pl.Int32()),
        # A run that failed or was cancelled does not.
        "shows_needs": pl.Boolean(),
        # False where only a summary of the run was measured, and null where its GPUs were not.
        "is_sampled": pl.Boolean(),
    }
)
