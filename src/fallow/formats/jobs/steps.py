"""What a job's steps used. Slurm records memory and GPU use only in their rows, which follow the job's own."""

import polars as pl

from fallow.formats.text.values import LARGEST
from fallow.model.samples.devices import MIB

_MIB_IN = {"": 1 / MIB, "K": 1 / 1024, "M": 1, "G": 1024, "T": MIB, "P": MIB << 10, "E": MIB << 20}
_SIZE = r"([0-9]+(?:\.[0-9]+)?)([KMGTPE]?)"
_IDLE_EXTERN_MIB = 50
c = pl.col


def with_step_use(table: pl.DataFrame) -> pl.DataFrame:
    """Gives each job's row the figures of its steps.

    For every task Slurm keeps the highest reading, and TRESUsageInTot adds those up. So it is a peak, never a mean.
    """
    key = next((name for name in ("job_id", "job_id_raw") if name in table.columns), None)
    if not key or {"tres_usage", "max_rss"}.isdisjoint(table.columns) or "steps: step_nodes" in table.columns:
        return table
    names = ("tres_usage", "max_rss", "tasks", "nodes", "alloc_tres", "state")
    steps = table.select(
        c(key).alias("id"),
        *(c(name) if name in table.columns else pl.lit(None, pl.String).alias(name) for name in names),
    )
    steps = steps.with_columns(
        job=c("id").str.extract(r"([^.\s]+)"), is_job=~c("id").str.contains(".", literal=True).fill_null(False)
    )
    if steps["is_job"].all():
        return table
    figures = _host_use() | (_gpu_peaks() if steps["tres_usage"].str.contains("gres/gpu").any() else {})
    # Each step is given the row of the last job before it that has its id.
    # A row that had to be mended is out of its place.
    owner = pl.when("is_job").then("row").forward_fill().over("job", order_by=["line", "row"])
    steps = steps.with_row_index("row").with_columns(line=table["line"]).with_columns(owner=owner)
    found = _read(steps.filter(~c("is_job"))).group_by("owner").agg(**figures)
    beside = steps.select("row").join(found, left_on="row", right_on="owner", how="left", maintain_order="left")
    return table.hstack(beside.drop("row"))


def _mib(text: pl.Expr, before: str) -> pl.Expr:
    parts = text.str.extract_groups(before + _SIZE).struct
    number = parts[0].cast(pl.Float64)
    return number * parts[1].replace_strict(_MIB_IN, default=None, return_dtype=pl.Float64)


def _read(steps: pl.DataFrame) -> pl.DataFrame:
    def count(text: pl.Expr) -> pl.Expr:
        number = text.str.extract(r"^\s*([0-9]+)(?:[.,]0*)?\s*$").cast(pl.Int64, strict=False)
        return pl.when(number.is_between(1, 2**31)).then(number)

    usage, is_launched = c("tres_usage"), c("id").str.contains(r"\.[0-9]")
    # A number with a unit is far over any possible one.
    busy = usage.str.extract(r"gres/gpuutil=([0-9]+(?:\.[0-9]+)?[KMGTPE]?)").str.replace("[A-Z]", "e30")
    steps = steps.with_columns(
        is_launched=is_launched,
        is_extern=c("id").str.contains(r"\.ex"),
        is_broken=is_launched & ~c("state").str.contains("^ *(COMPLETED|CD)").fill_null(True),
        is_batch=c("id").str.contains(r"\.ba"),
        tasks=pl.coalesce(count(c("tasks")), pl.when(~is_launched).then(1)),
        nodes=pl.coalesce(count(c("nodes")), count(c("alloc_tres").str.extract(r"(?:^|,)node=([0-9]+)"))),
        largest=_mib(c("max_rss"), r"^\s*"),
        busy=busy.cast(pl.Float64),
        gpu_memory=_mib(usage, "gres/gpumem="),
    )
    # Without TRESUsageInTot, every task counts as the largest, as it does in seff before 24.11.
    memory = pl.coalesce(_mib(usage, "(?:^|,)mem="), c("largest") * c("tasks"))
    return steps.with_columns(memory=pl.when(memory < LARGEST).then(memory), is_summed=usage.str.contains("(^|,)mem="))


def _gpu_peaks() -> dict[str, pl.Expr]:
    return {
        "step_busy": pl.max("busy"),
        "step_memory": pl.max("gpu_memory"),
        "step_batch_busy": c("busy").filter("is_batch").max(),
    }


def _host_use() -> dict[str, pl.Expr]:
    memory, launched = c("memory"), c("nodes").filter("is_launched")
    is_measured = (memory.max() > 0) & ~(memory.is_null() & (c("largest") > 0)).any()
    # A node has at most its even share of a step and one task more. Steps may have run at once, so they are added up.
    on_a_node = pl.min_horizontal(memory, memory / c("nodes") + c("largest")).sum()
    # A step that was not measured, or did not end well, may have needed any amount.
    is_bounded = is_measured & ~(c("is_broken") | (c("is_launched") & memory.is_null())).any()
    # Work that is started through ssh shows only in the extern step, which spans all nodes.
    is_placed = (launched.null_count() == 0) & ~(
        c("is_extern") & (memory > _IDLE_EXTERN_MIB * c("nodes").fill_null(1))
    ).any()
    uneven = pl.when(c("is_summed") & (c("tasks") > 1)).then(100 * c("largest") * c("tasks") / memory)
    figures = {
        "step_memory_mib": pl.when(is_measured).then(memory.max().round(3)),
        "node_memory_bound_mib": pl.when(is_bounded).then(on_a_node.ceil().cast(pl.Int64, strict=False)),
        "largest_task_pct": pl.when(is_measured).then(uneven.sort_by(memory, nulls_last=False).last().round(2)),
        "step_nodes": pl.when(is_placed).then(1 + launched.sum()),
        "step_tasks": c("tasks").filter("is_launched").max(),
        "broken_steps": c("is_broken").sum().cast(pl.Int64),
    }
    return {f"steps: {name}": figure for name, figure in figures.items()}
