"""What the views of a watched command and of a job share: GPUs, host, periods and findings."""

import shutil
from typing import Any

import polars as pl

from fallow.analysis.findings.base import ACTIVITY_NAMES, LINK_NAMES
from fallow.analysis.findings.rules import OVERRULED
from fallow.analysis.job.profile import Profile
from fallow.analysis.job.sbatch_advice import header_text
from fallow.model.units import counted, format_mib, format_period
from fallow.report.job.stalls import phase_rows, place_lines, place_tables
from fallow.report.job.timelines import host_figures, packed_trace
from fallow.report.render.figures import UNKNOWN, Answer, core_time, number, percent, size
from fallow.report.render.output import as_record
from fallow.report.render.page import PortalParts, render
from fallow.report.render.terminal import text_table, wrapped
from fallow.system.text import printable

_BARS = "▁▂▃▄▅▆▇█"
_QUIET_LINK_MIB_S = 20
_TIMINGS = {"together": " Its GPUs stall together.", "apart": " Its GPUs stall at different moments.", None: ""}
TOO_LITTLE = "Not enough data: the run was too short, too much of it is missing, or others used its GPUs."


def profile_record(profile: Profile) -> dict[str, Any]:
    return as_record(profile, without=("facts", "trace", "host_curve"))


def profile_page(
    template: str, profile: Profile, basis: str = "measured", portal: PortalParts | None = None, **values: object
) -> str:
    gpus = [gpu | {"label": gpu_label(profile, gpu)} for gpu in profile.gpus.to_dicts()]
    return render(
        template,
        portal,
        profile=profile,
        basis=basis,
        answers=_answers(profile, basis),
        gpus=gpus,
        shown=[gpu["label"] for gpu in gpus if (gpu["node"], gpu["gpu_uuid"]) in profile.trace.gpus],
        periods=[(period, period_sentence(profile, period)) for period in profile.periods.to_dicts()],
        findings=finding_texts(profile),
        places=place_tables(profile),
        phases=phase_rows(profile),
        cause_header=header_text(profile.stalls.header) if profile.stalls else "",
        figures=host_figures(profile),
        trace=packed_trace(profile),
        **values,
    )


def sparkline_width() -> int:
    return max(10, min(48, shutil.get_terminal_size().columns - 46))


def gpu_lines(profile: Profile) -> list[str]:
    places = {gpu: nth for nth, gpu in enumerate(profile.trace.gpus)}
    lines = []
    for gpu in profile.gpus.to_dicts():
        if (place := places.get((gpu["node"], gpu["gpu_uuid"]))) is not None:
            lines += ["", *_one_gpu(profile, gpu, place)]
    if hidden := profile.gpus.height - len(places):
        lines += ["", f"{counted(hidden, 'more GPU')}: see the page or the JSON. These are the least and most active."]
    return lines


def host_lines(profile: Profile) -> list[str]:
    """The lines for CPU and host memory use, compared with the job's request where that is known."""
    curve, cpus, mem_mib = profile.host_curve, profile.facts["cpus"], profile.facts["mem_mib"]
    most_cores, memory = curve.select(pl.col("cpu_cores", "memory_mib").max().fill_null(0)).row(0)
    nodes = profile.facts["nodes"] or 1
    limit = (
        f" of {size(mem_mib / nodes)}{' on a node' * (nodes > 1)}" if mem_mib and profile.host_memory_peak_mib else ""
    )

    def line(label: str, column: str, top: float, text: str) -> str:
        if curve.height > 1:
            text = f"{sparkline(curve['after_s'], curve[column], profile.run_s or 0, top, sparkline_width())}  {text}"
        return f"  {label:<12}{text}"

    peak = f"peak {size(profile.host_memory_peak_mib)}" if profile.host_memory_peak_mib else "not measured"
    lines = [line("CPU", "cpu_cores", cpus or max(1, most_cores), cores(profile) + (f" of {cpus}" if cpus else ""))]
    if profile.host_memory_peak_mib or not profile.facts["step_memory_mib"]:
        lines.append(line("Memory", "memory_mib", mem_mib or memory, peak + limit))
    return lines


def verdict_lines(profile: Profile, without_findings: str) -> list[str]:
    lines = []
    if profile.gpus.height:
        sentences = [period_sentence(profile, period) for period in profile.periods.to_dicts()]
        lines += ["", "Periods", *(wrapped(text, "  ") for text in sentences or ["None."])]
    if phases := phase_rows(profile):
        lines += ["", "Phases", text_table(phases).rstrip("\n")]
    lines += [*place_lines(profile), "", "Findings"]
    for title, stake, text in finding_texts(profile):
        lines += [f"  {title}{f': {stake}' if stake else ''}", wrapped(printable(text), "    ")]
    return lines + ([wrapped(without_findings, "  ")] if without_findings else [])


def finding_texts(profile: Profile) -> list[tuple[str, str, str]]:
    """Each finding's title, what is at stake, and text. The verdict comes before advice, and no remedy twice."""
    texts, given = [], set()
    for finding in profile.findings:
        stake = (
            gpu_time(finding.gpu_hours)
            if finding.gpu_hours
            else core_time(finding.core_hours)
            if finding.core_hours
            else ""
        )
        remedy = "Its cause is above." if finding.remedy in given else finding.remedy
        texts.append((finding.title, stake and f"up to {stake}", f"{finding.evidence} {remedy}"))
        given.add(finding.remedy)
    if verdict := profile.verdict:
        advice_at = next((nth for nth, finding in enumerate(profile.findings) if finding.rule in OVERRULED), len(texts))
        texts.insert(advice_at, (verdict.title, "", f"{verdict.evidence} {verdict.remedy}"))
    return texts


def no_findings(profile: Profile) -> str:
    """The remark to show beside the findings, or in their place if there are none."""
    if not profile.judged_gpus:
        return TOO_LITTLE
    if unjudged := max(profile.gpus.height, profile.facts["gpus"] or 0) - profile.judged_gpus:
        return f"{'There' if profile.findings else 'None, but there'} is not enough data on {counted(unjudged, 'GPU')}."
    return (
        ""
        if profile.findings or profile.verdict
        else "None that costs enough to name."
        if place_tables(profile)
        else "None."
    )


def period_sentence(profile: Profile, period: dict[str, Any]) -> str:
    every = f"Every {format_period(period['period_s'])}"
    traffic = (
        period["transfer"] and f"{LINK_NAMES[period['transfer']]} carries {format_mib(period['transfer_mib_s'])}/s"
    )
    seen = f"Seen in {counted(period['cycles'], 'cycle')}, with {percent(period['confidence_pct'])} confidence."
    if period["interval_s"] > 0.2 or (period["series"] == "busy" and period["period_s"] < 4):
        seen += f" With a new reading only every {format_period(period['interval_s'])}, the true cycle may be faster."
    if period["stall_s"] is None:
        return f"{every}, {traffic} for {percent(period['transfer_pct'])} of the cycle, and no GPU stalls. {seen}"
    fall = f"from {percent(period['between_stalls_pct'])} to {percent(period['in_stall_pct'])}"
    lasts = f"{format_period(period['stall_s'])} ({percent(period['stall_pct'])} of the cycle)"
    lagging = profile.gpus.filter(pl.col("gpu_uuid") == (period["lagging_gpu_uuid"] or "")).to_dicts()
    timing = f" The others wait for {gpu_label(profile, lagging[0])}." if lagging else _TIMINGS[period["timing"]]
    meanwhile = f", while {traffic}" if traffic else ""
    text = f"{every}, {ACTIVITY_NAMES[period['series']]} falls {fall} for {lasts}{meanwhile}."
    return f"{text}{timing} That costs {gpu_time(period['stall_gpu_hours'])}. {seen}"


def sparkline(times: pl.Series, values: pl.Series, run_s: float, top: float, width: int) -> str:
    """Bars of means from 0 to `top`. The lowest bar is zero, and a blank unknown. A value lasts until the next."""
    # Every value must count, or aliasing would give a periodic series a beat that it does not have.
    points = max(8, 2 * len(times) // width)
    fine = points * width
    grid = pl.DataFrame({"time": [(nth + 0.5) * run_s / fine for nth in range(fine)]})
    known = pl.DataFrame({"time": times, "value": values}).cast(pl.Float64).sort("time")
    cell = pl.int_range(fine) // points
    cells = grid.join_asof(known, on="time").group_by(cell, maintain_order=True).agg(pl.mean("value"))
    shares = (None if mean is None else mean / top if top else 0 for mean in cells["value"])
    return "".join(" " if s is None else _BARS[min(7, max(s > 0.02, round(s * 7)))] for s in shares)


def gpu_label(profile: Profile, gpu: dict[str, Any]) -> str:
    node = f"{gpu['node']} " if len(profile.nodes) > 1 else ""
    if gpu["gpu_index"] is None:
        return printable(
            node + (gpu["gpu_uuid"][:12] if gpu["gpu_uuid"][0] != "/" else f"GPU {gpu['gpu_uuid'].rpartition('/')[2]}")
        )
    # Tasks that each see only their own GPU all call it 0, and a GPU's MIG instances share its number.
    same = profile.gpus.filter(pl.col("node") == gpu["node"], pl.col("gpu_index") == gpu["gpu_index"]).height
    return printable(f"{node}GPU {gpu['gpu_index']}" + (f" ({gpu['gpu_uuid'][:12]})" if same > 1 else ""))


def gpu_time(hours: float) -> str:
    scale, unit = (1, "hour") if hours >= 1 else (60, "minute") if hours >= 1 / 40 else (3600, "second")
    return f"{(text := number(round(hours * scale, 1)))} GPU-{unit}{'s' * (text != '1')}"


def cores(profile: Profile) -> str:
    return UNKNOWN if profile.cpu_cores is None else f"{profile.cpu_cores:.{1 + (profile.cpu_cores < 1)}f} cores"


def _one_gpu(profile: Profile, gpu: dict[str, Any], place: int) -> list[str]:
    trace = profile.trace
    steps = pl.DataFrame({"at": range(-(-trace.length_ms // trace.bucket_ms))})
    curve = steps.join(trace.buckets.filter(gpu=place), on="at", how="left", maintain_order="left")
    times = curve["at"] * trace.bucket_ms / 1000

    def line(label: str, column: str, top: float, text: str) -> list[str]:
        if not curve[column].count():
            return []
        # A single empty step is only a stale tick, so it is filled in.
        values = curve[column].fill_null(strategy="forward", limit=1).fill_null(strategy="backward", limit=1)
        return [f"  {label:<12}{sparkline(times, values, trace.length_ms / 1000, top, sparkline_width())}  {text}"]

    def link(name: str) -> list[str]:
        """Nothing for a link that carries no more than the driver's own chatter."""
        rates = gpu[f"{name}_rx_mib_s"] or 0, gpu[f"{name}_tx_mib_s"] or 0
        top = trace.buckets.select(pl.max(f"{name} mean").fill_null(0)).item()
        text = "{}/s in, {}/s out".format(*map(size, rates))
        return line(LINK_NAMES[name], f"{name} mean", top, text) if sum(rates) >= _QUIET_LINK_MIB_S else []

    facts = [gpu_label(profile, gpu), *filter(None, [printable(gpu["gpu_model"] or "")])]
    facts += [f"shared for {percent(gpu['shared_pct'])} of the time"] if gpu["shared_pct"] else []
    total = gpu["gpu_memory_total_mib"]
    of_total = f" of {size(total)}" if total else ""
    memory = curve.select(pl.max("memory most").fill_null(0)).item()
    # All GPUs share one power scale.
    power = trace.buckets.select(pl.max("power most").fill_null(0)).item()
    return [
        "  ".join(facts),
        *line("SM activity", "sm mean", 100, percent(gpu["sm_active_pct"])),
        *line("Busy time", "busy mean", 100, percent(gpu["busy_pct"])),
        *line("Memory", "memory most", total or memory, f"peak {size(gpu['memory_peak_mib'])}{of_total}"),
        *line("Power", "power mean", power, f"{number(gpu['power_w'])} W"),
        *link("pcie"),
        *link("nvlink"),
    ]


def _answers(profile: Profile, basis: str) -> list[Answer]:
    facts, answers = profile.facts, []
    count = facts["seen_gpus"] or 0
    gpus = f"its {count} GPUs" if count > 1 else "its GPU"
    busy = "" if profile.busy_pct is None else f"Something ran on {gpus} for {percent(profile.busy_pct)} of the time."
    if profile.sm_active_pct is not None:
        text = f"The share of the GPU's processors at work. {busy}"
        answers.append(Answer("SM activity", percent(profile.sm_active_pct), text, basis))
    elif busy:
        answers.append(
            Answer("Busy time", percent(profile.busy_pct), f"{busy} How hard it worked is not measured.", basis)
        )
    if facts["gpu_memory_peak_mib"] is not None:
        of = f", of {size(facts['gpu_memory_total_mib'])}" if facts["gpu_memory_total_mib"] else ""
        answers.append(
            Answer("GPU memory", size(facts["gpu_memory_peak_mib"]), f"The most that it held on one GPU{of}.", basis)
        )
    if profile.cpu_cores is not None:
        text = f"On average, of {counted(facts['cpus'], 'CPU')}." if facts["cpus"] else "On average."
        if profile.host_memory_peak_mib:
            text += f" Host memory peaked at {size(profile.host_memory_peak_mib)}."
        answers.append(Answer("CPU", cores(profile), text, basis))
    if facts["step_memory_mib"] and not profile.host_memory_peak_mib:
        of = f", of {size(facts['mem_mib'])}" if facts["mem_mib"] else ""
        answers.append(Answer("Memory", size(facts["step_memory_mib"]), f"In its largest step{of}.", basis))
    return answers
