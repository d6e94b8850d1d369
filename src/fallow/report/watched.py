"""A watched command's summary, for the terminal and as a page."""

import shlex
import shutil
from collections.abc import Sequence
from typing import Any

import polars as pl

from fallow.analysis.findings import Finding
from fallow.analysis.watched import Watched
from fallow.model.units import counted, format_mib
from fallow.report.figures import UNKNOWN, Answer, duration, number, percent
from fallow.report.output import as_record, printable
from fallow.report.page import render
from fallow.report.terminal import wrapped
from fallow.report.timelines import watched_figures

_BARS = "▁▂▃▄▅▆▇█"
_MOST_GPUS_SHOWN = 16


def watched_record(watched: Watched) -> dict[str, Any]:
    return as_record(watched, without=("grain_s", "curves", "host_curve"))


def watched_summary(watched: Watched) -> str:
    width = max(10, min(48, shutil.get_terminal_size().columns - 42))
    lines = ["", f"fallow watch: {_shortened(command_line(watched), 2 * width)}", outcome(watched)]
    shown = shown_gpus(watched)
    for gpu in shown:
        lines += ["", *_gpu_lines(watched, gpu, width)]
    if hidden := watched.gpus.height - len(shown):
        lines += ["", f"{counted(hidden, 'more GPU')}: see --out or --summary. These are the least and most active."]
    if not shown:
        lines += ["", no_gpu(watched)]
    lines += ["", "Host" + (", all tasks" if watched.tasks > 1 else ""), *_host_lines(watched, width)]
    if shown:
        lines += ["", "Findings", *map(_finding_lines, watched.findings)]
        lines += [] if watched.findings else [wrapped(no_findings(watched), "  ")]
    return "\n".join(lines) + "\n"


def watched_page(watched: Watched) -> str:
    shown = shown_gpus(watched)
    return render(
        "watched.html",
        watched=watched,
        command=command_line(watched),
        outcome=outcome(watched),
        answers=_answers(watched),
        gpus=[gpu | {"label": gpu_label(watched, gpu)} for gpu in watched.gpus.to_dicts()],
        shown=[gpu_label(watched, gpu) for gpu in shown],
        no_findings=no_findings(watched) if shown else no_gpu(watched),
        at_stake=at_stake,
        size=_size,
        figures=watched_figures(watched, shown),
    )


def sparkline(times: pl.Series, values: pl.Series, run_s: float, top: float, width: int) -> str:
    """Means from 0 to `top`, with the lowest bar for none at all. Each value lasts until the next; unknown is blank."""
    fine = 8 * width
    grid = pl.DataFrame({"time": [(nth + 0.5) * run_s / fine for nth in range(fine)]})
    known = pl.DataFrame({"time": times, "value": values}).cast(pl.Float64).sort("time")
    cells = (
        grid.join_asof(known, on="time").group_by(pl.int_range(fine) // 8, maintain_order=True).agg(pl.mean("value"))
    )
    shares = (None if mean is None else mean / top if top else 0 for mean in cells["value"])
    return "".join(" " if s is None else _BARS[min(7, max(s > 0.02, round(s * 7)))] for s in shares)


def command_line(watched: Watched) -> str:
    return printable(shlex.join(watched.command))


def outcome(watched: Watched) -> str:
    ending = f"Exit status {watched.exit_status} after" if watched.exit_status is not None else "Recorded for"
    ending = f"Ended by {watched.signal} after" if watched.signal else ending
    place = printable(watched.nodes[0]) if len(watched.nodes) == 1 else counted(len(watched.nodes), "node")
    job = f", in job {watched.job_id}" if watched.job_id else ""
    tasks = f", as {watched.tasks} tasks" if watched.tasks > 1 else ""
    lasted = f"{watched.run_s:.1f} s" if watched.run_s < 10 else duration(watched.run_s)
    return f"{ending} {lasted} on {place}{job}{tasks}. All figures are measured."


def shown_gpus(watched: Watched) -> list[dict[str, Any]]:
    gpus = watched.gpus.with_row_index("nth")
    if gpus.height > _MOST_GPUS_SHOWN:
        ranked = gpus.sort(pl.coalesce("sm_active_pct", "busy_pct"))
        gpus = pl.concat([ranked.head(_MOST_GPUS_SHOWN // 2), ranked.tail(_MOST_GPUS_SHOWN // 2)]).sort("nth")
    return gpus.to_dicts()


def gpu_label(watched: Watched, gpu: dict[str, Any]) -> str:
    node = f"{gpu['node']} " if len(watched.nodes) > 1 else ""
    # Tasks that each see only their own GPU all call it 0, and a card's MIG instances share its number.
    same = watched.gpus.filter(pl.col("node") == gpu["node"], pl.col("gpu_index") == gpu["gpu_index"]).height
    return printable(f"{node}GPU {gpu['gpu_index']}" + (f" ({gpu['gpu_uuid'][:12]})" if same > 1 else ""))


def no_gpu(watched: Watched) -> str:
    if watched.gpus_in_sight:
        return f"The command was not seen on any of the {counted(watched.gpus_in_sight, 'GPU')} here."
    return "No GPU was found, so only CPU and memory were measured. See: fallow doctor"


def no_findings(watched: Watched) -> str:
    if watched.judged_gpus:
        unjudged = watched.gpus.height - watched.judged_gpus
        return f"None, but there is not enough data on {counted(unjudged, 'GPU')}." if unjudged else "None."
    return "Not enough data: the run was too short, too much of it is missing, or others used its GPUs."


def at_stake(finding: Finding) -> str:
    hours = finding.gpu_hours
    amount, unit = (
        (hours, "hour") if hours >= 1 else (hours * 60, "minute") if hours >= 1 / 40 else (hours * 3600, "second")
    )
    return f"{number(round(amount, 1))} GPU-{unit}s"


def _gpu_lines(watched: Watched, gpu: dict[str, Any], width: int) -> list[str]:
    curve = watched.curves.filter(node=gpu["node"], gpu_uuid=gpu["gpu_uuid"])

    def line(label: str, column: str, top: float, text: str) -> list[str]:
        if not curve[column].count():
            return []
        return [f"  {label:<12}{sparkline(curve['after_s'], curve[column], watched.run_s, top, width)}  {text}"]

    facts = [gpu_label(watched, gpu), printable(gpu["gpu_model"] or "")]
    facts += [f"shared for {percent(gpu['shared_pct'])} of the time"] if gpu["shared_pct"] else []
    size = gpu["gpu_memory_total_mib"]
    highest = curve.select(pl.col("memory_peak_mib", "power_w").max().fill_null(0)).row(0)
    return [
        "  ".join(facts),
        *line("SM activity", "sm_active_pct", 100, percent(gpu["sm_active_pct"])),
        *line("Busy time", "busy_pct", 100, percent(gpu["busy_pct"])),
        *line(
            "Memory", "memory_peak_mib", size or highest[0], f"peak {_size(gpu['memory_peak_mib'])} of {_size(size)}"
        ),
        *line("Power", "power_w", highest[1], f"{number(gpu['power_w'])} W"),
    ]


def _host_lines(watched: Watched, width: int) -> list[str]:
    curve = watched.host_curve
    cores, memory = curve.select(pl.col("cpu_cores", "memory_mib").max().fill_null(0)).row(0)

    def line(label: str, column: str, top: float, text: str) -> str:
        bars = sparkline(curve["after_s"], curve[column], watched.run_s, top, width) + "  " if curve.height > 1 else ""
        return f"  {label:<12}{bars}{text}"

    peak = f"peak {_size(watched.host_memory_peak_mib)}" if watched.host_memory_peak_mib else "too brief to measure"
    return [line("CPU", "cpu_cores", max(1, cores), _cores(watched)), line("Memory", "memory_mib", memory, peak)]


def _finding_lines(finding: Finding) -> str:
    return f"  {finding.title}: up to {at_stake(finding)}\n{wrapped(f'{finding.evidence} {finding.remedy}', '    ')}"


def _answers(watched: Watched) -> Sequence[Answer]:
    host = Answer("CPU", _cores(watched), f"Host memory peaked at {_size(watched.host_memory_peak_mib)}.", "measured")
    if watched.gpus.is_empty():
        return [host]
    gpus = f"its {watched.gpus.height} GPUs" if watched.gpus.height > 1 else "its GPU"
    busy = (
        f"Something ran on {gpus} for {percent(watched.busy_pct)} of the time." if watched.busy_pct is not None else ""
    )
    if watched.sm_active_pct is None:
        work = Answer("Busy time", percent(watched.busy_pct), f"{busy} How hard it worked is not measured.", "measured")
    else:
        work = Answer(
            "SM activity",
            percent(watched.sm_active_pct),
            f"The share of the GPU's processors at work. {busy}",
            "measured",
        )
    fullest = watched.gpus.sort("memory_peak_mib", descending=True, nulls_last=True).row(0, named=True)
    text = f"The most that it held on one GPU, of {_size(fullest['gpu_memory_total_mib'])}."
    return [work, Answer("GPU memory", _size(fullest["memory_peak_mib"]), text, "measured"), host]


def _cores(watched: Watched) -> str:
    return UNKNOWN if watched.cpu_cores is None else f"{watched.cpu_cores:.{1 + (watched.cpu_cores < 1)}f} cores"


def _size(mib: float | None) -> str:
    return UNKNOWN if mib is None else format_mib(mib)


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
