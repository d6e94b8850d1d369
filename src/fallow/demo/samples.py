"""What a monitor would have stored of the generated cluster. Nothing here is measured.

Ten days would be 2.8 billion samples. So each user's programs get a short stretch, which is searched for periods as
real samples are, and stands for every run of that program.
"""

from typing import Any

import numpy as np
import polars as pl

from fallow.analysis.periods.phases import find_phases
from fallow.demo.cluster import dealt
from fallow.demo.programs import FULL_W, IDLE_W, ONE_GPU, SEVERAL_GPUS, TICK_S, Kind, Program, draw_program
from fallow.model.jobs.history import History
from fallow.model.jobs.table import shaped
from fallow.model.samples.usage import PERIODS, USAGE, with_few_sms
from fallow.model.units import DAY_MS, MINUTE_MS

_GPUS_MIB = {"a100": 40_960, "h100": 81_559}
_MONITORED, _MISUSES_GPUS, _PREPARES, _LINGERS = 0.96, 0.12, 0.1, 0.05
c = pl.col


def generate_measurements(history: History, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Generates the jobs' measurements, as rows of USAGE and rows of PERIODS."""
    random = np.random.default_rng([seed, 1])
    jobs = history.jobs.filter(random.random(history.jobs.height) < _MONITORED)
    jobs = jobs.with_columns(program=pl.struct("user", "name").rank("dense") - 1)
    sizes = jobs.group_by("program").agg(jobs=pl.len(), several=pl.max("gpus") > 1).sort("program")
    kinds: dict[int, Kind] = {}
    for several, choices in enumerate((ONE_GPU, SEVERAL_GPUS)):
        own = sizes.filter(several=bool(several))
        classes = dealt(own["jobs"].to_numpy(), np.array([kind.weight for kind in choices]))
        kinds |= {program: choices[nth] for program, nth in zip(own["program"], classes, strict=True)}
    programs = [draw_program(kinds[nth], random) for nth in range(sizes.height)]
    habits = pl.DataFrame([_habits(program, random) for program in programs]).with_row_index("program")
    jobs = jobs.join(habits, on="program", maintain_order="left")
    jobs = jobs.with_columns(source=pl.lit("generated"), holder=pl.lit("job"), job_start="start")
    gpus = _each_gpu(jobs)
    means = pl.DataFrame([row for nth, program in enumerate(programs) for row in _means(nth, program)])
    phases = pl.DataFrame([row for nth, program in enumerate(programs) for row in _phases(nth, program)])
    usage = pl.concat([_gpu_usage(gpus.join(means, on=["program", "role"])), _host_usage(jobs)])
    return usage, _periods(gpus.filter("is_used").join(phases, on=["program", "role"]))


def as_timeline(usage: pl.DataFrame) -> pl.DataFrame:
    """The rows cut at midnight and where work begins and ends, and hosts' more finely. Their sums stay the same."""
    start, end, first, last = (c(name).dt.epoch("ms") for name in ("start", "end", "first_active", "last_active"))
    step = pl.when(c("gpu_uuid").is_null()).then(10 * MINUTE_MS).otherwise(DAY_MS)
    cuts = (
        pl.concat_list(start, first, last, pl.int_ranges(start // step * step + step, end, step), end)
        .list.drop_nulls()
        .list.unique()
        .list.sort()
    )
    rows = usage.with_columns(cuts=cuts).with_columns(since=c("cuts").list.head(c("cuts").list.len() - 1))
    rows = rows.with_columns(until=c("cuts").list.slice(1)).drop("cuts").explode("since", "until").drop_nulls("since")
    length, works = c("until") - c("since"), ((c("since") >= first) & (c("until") <= last)).fill_null(False)
    share, of_work = length / (end - start), pl.when(works).then(length / (last - first)).otherwise(0)
    idle_s = (c("held_s") * share - (c("held_s") - c("idle_s")) * of_work).clip(lower_bound=0)
    energy_j = IDLE_W * c("held_s") * share + (c("energy_j") - IDLE_W * c("held_s")) * of_work
    pieces = rows.with_columns(
        c("held_s", "gpu_s", "measured_s", "sm_measured_s", "host_measured_s", "cpu_s") * share,
        c("few_sms_s", "few_sms_work_s") * of_work,
        c("sm_active_pct", "busy_pct") * of_work / share,
        start="since",
        end="until",
        first_active=pl.when(works).then("since"),
        last_active=pl.when(works).then("until"),
        idle_s=idle_s,
        idle_energy_j=IDLE_W * idle_s,
        energy_j=energy_j,
        power_w=energy_j / (c("held_s") * share),
    )
    return shaped(pieces, USAGE)


def _habits(program: Program, random: np.random.Generator) -> dict[str, Any]:
    return {
        "roles": len(program.busy),
        "memory_mib": program.memory_mib,
        "uses_one_gpu": random.random() < _MISUSES_GPUS,
        "head_share": random.uniform(0.1, 0.4) * (random.random() < _PREPARES),
        "tail_share": random.uniform(0.1, 0.5) * (random.random() < _LINGERS),
        "cores_a_gpu": random.uniform(1, 3.5),
        "host_memory_share": random.beta(1.5, 4),
    }


def _means(nth: int, program: Program) -> list[dict[str, Any]]:
    return [
        {
            "program": nth,
            "role": int(role),
            "sm": float(program.grid.gpus[role]["activity"].mean()),
            "busy": float(busy.mean()),
            "still": float((busy < 1).mean()),
        }
        for role, busy in program.busy.items()
    ]


def _phases(nth: int, program: Program) -> list[dict[str, Any]]:
    """The program's periods, with `periodic_s` and `lost_s` as shares of its sampled stretch."""
    length_s = len(program.busy["0"]) * TICK_S
    return [
        dict.fromkeys(("transfer", "transfer_mib_s", "in_stall_pct", "in_step"))
        | row
        | {"program": nth, "role": int(row["gpu_uuid"])}
        | {name: row.get(name, 0) / length_s for name in ("periodic_s", "lost_s")}
        for row in find_phases(program.grid)
    ]


def _node(nth: pl.Expr) -> pl.Expr:
    """The generated log does not say where jobs ran, so each is put on its type's first nodes."""
    return pl.format("{}-{}", "gpu_type", (nth + 1).cast(pl.String).str.zfill(2))


def _each_gpu(jobs: pl.DataFrame) -> pl.DataFrame:
    gpus = jobs.with_columns(nth=pl.int_ranges("gpus")).explode("nth")
    is_used = (c("nth") == 0) | ~c("uses_one_gpu")
    return gpus.with_columns(
        node=_node(c("nth") // 8),
        gpu_uuid=pl.format("{}-{}", "job_id", "nth"),
        gpu_index=c("nth") % 8,
        role=pl.when(c("roles") > 1, c("nth") == c("gpus") - 1).then(2).otherwise(0).cast(pl.Int64),
        is_used=is_used,
        at_work_s=c("run_s") * (1 - c("head_share") - c("tail_share")) * is_used,
    )


def _gpu_usage(gpus: pl.DataFrame) -> pl.DataFrame:
    share, works = c("at_work_s") / c("run_s"), c("is_used") & (c("busy") > 0)
    idle_s = c("run_s") - c("at_work_s") * (1 - c("still"))
    power_w = IDLE_W + (FULL_W - IDLE_W) * c("sm") * share / 100
    rows = gpus.with_columns(
        **{name: c("run_s") for name in ("held_s", "gpu_s", "measured_s", "sm_measured_s")},
        **dict.fromkeys(("memory_used_mib", "memory_peak_mib"), c("memory_mib").round() * c("is_used")),
        gpu_model=c("gpu_type").str.to_uppercase(),
        gpu_memory_total_mib=c("gpu_type").replace_strict(_GPUS_MIB),
        card_share=1,
        shared_s=0,
        sm_active_pct=c("sm") * share,
        busy_pct=c("busy") * share,
        idle_s=idle_s,
        power_w=power_w,
        energy_j=power_w * c("run_s"),
        idle_energy_j=IDLE_W * idle_s,
        first_active=pl.when(works).then(c("start") + pl.duration(seconds=c("run_s") * c("head_share"))),
        last_active=pl.when(works).then(c("end") - pl.duration(seconds=c("run_s") * c("tail_share"))),
    )
    return shaped(with_few_sms(rows), USAGE)


def _host_usage(jobs: pl.DataFrame) -> pl.DataFrame:
    rows = jobs.with_columns(nth=pl.int_ranges("nodes")).explode("nth")
    rows = rows.with_columns(
        node=_node(c("nth")),
        host_measured_s="run_s",
        cpu_s=c("run_s") * c("cores_a_gpu") * c("gpus") / c("nodes"),
        host_memory_peak_mib=(c("mem_mib") * c("host_memory_share") / c("nodes")).round(),
    )
    return shaped(rows, USAGE)


def _periods(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.filter(c("at_work_s") > 6 * c("period_s")).with_columns(
        c("periodic_s", "lost_s") * c("at_work_s"), searched_s="run_s", in_step=pl.when(c("gpus") > 1).then(True)
    )
    return shaped(rows, PERIODS)
