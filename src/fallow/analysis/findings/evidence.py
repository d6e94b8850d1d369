"""What each rule saw, in a sentence or two."""

import math
from typing import Any

from fallow.model.units import HOUR, counted, format_duration, format_mib, format_period

Facts = dict[str, Any]
LINK_NAMES = {"pcie": "PCIe", "nvlink": "NVLink", "network": "the network"}
ACTIVITY_NAMES = {"sm": "SM activity", "busy": "busy time"}
_COARSE = {"jobstats": " in Jobstats' readings", "slurm": " in Slurm's readings"}


def never_used(run: Facts) -> str:
    lasted = format_duration(run["unused_hours"] * HOUR / run["cards"])
    gpus = counted(run["seen_gpus"], "GPU")
    return f"In {lasted}, {gpus} did next to nothing{_COARSE.get(run['measured_by'], '')}."


def unused_gpus(run: Facts) -> str:
    some = f"{run['unused_gpus']} of its {run['seen_gpus']} GPUs"
    return f"{some} did next to nothing{_COARSE.get(run['measured_by'], '')}."


def idle_memory(run: Facts) -> str:
    gpus, held = counted(run["holding_gpus"], "GPU"), format_mib(run["holding_mib"])
    if run["measured_by"] in _COARSE:
        return f"{gpus} held up to {held}, and did next to nothing{_COARSE[run['measured_by']]}."
    return f"{gpus} held {held} on average, and did nothing for {run['holding_idle_pct']:.0f}% of the time."


def idle_head(run: Facts) -> str:
    return f"Its GPUs were idle for {format_duration(run['head_s'])} before the work began."


def idle_tail(run: Facts) -> str:
    return f"Its GPUs were idle for {format_duration(run['tail_s'])} after the work ended."


def idle_middle(run: Facts) -> str:
    return f"Partway through, its GPUs were idle for {format_duration(run['middle_s'])} on end."


def few_sms(run: Facts) -> str:
    gpus = counted(run["thin_gpus"], "GPU")
    return (
        f"For {run['thin_busy_pct']:.0f}% of the time, {gpus} read busy with {run['thin_sm_pct']:.1f}% of SMs active."
    )


def starved(run: Facts) -> str:
    if run["starving_hours"] is None:
        return f"While at work, it did nothing between bursts for {run['between_bursts_pct']:.0f}% of the time."
    period = run["starving"]
    every, pause = format_period(period["period_s"]), format_period(period["stall_s"])
    return f"It works in a burst every {every}, and waits for {pause} of that, or {period['stall_pct']:.0f}%."


def communication_stall(run: Facts) -> str:
    period = run["communication"]
    return f"{_stall(period)}, while {LINK_NAMES[period['transfer']]} carries {format_mib(period['transfer_mib_s'])}/s."


def periodic_pause(run: Facts) -> str:
    return f"{_stall(run['pause'])}."


def lagging_gpu(run: Facts) -> str:
    period = run["lag"]
    gpu = f"GPU {period['lagging_gpu_index']}" + (f" of {period['lagging_node']}" if period["lagging_node"] else "")
    every, pause = format_period(period["period_s"]), format_period(period["stall_s"])
    return f"Every {every} the other GPUs stall for {pause}, while {gpu} works on for some or all of that."


def would_share(run: Facts) -> str:
    when = "It" if run["measured_by"] in _COARSE else "While at work it"
    return f"{when} was {run['working_busy_pct']:.0f}% busy, and {_memory(run)}."


def would_fit_mig(run: Facts) -> str:
    slices = f"That fits {run['mig_slices_needed']} of the card's 7 slices."
    return f"While busy, {max(1, run['working_sm_pct']):.0f}% of its SMs were active, and {_memory(run)}. {slices}"


def smaller_card(run: Facts) -> str:
    peak, size = format_mib(run["gpu_memory_peak_mib"]), format_mib(run["gpu_memory_total_mib"])
    other = f"{run['smaller_card']}, with {format_mib(run['smaller_card_mib'])}"
    return f"It worked lightly, and held at most {peak} of {size}. The cluster also has the {other}."


def long_limit(run: Facts) -> str:
    return f"It asked for {format_duration(run['time_limit_s'])}, and was done in {format_duration(run['run_s'])}."


def timed_out(run: Facts) -> str:
    return f"It was stopped after {format_duration(run['run_s'])}, and lost whatever it had not saved."


def strands_gpus(run: Facts) -> str:
    took = f"{run['node_share_pct']:.0f}% of a node's {run['stranded_by']}"
    gpus = f"{run['gpus_a_node']:.3g} of its {run['node_gpus']} GPUs"
    left = f"which left too little for {counted(run['cramped_gpus'], 'other')}"
    free = f" On average, {run['stranded_gpus']:.2g} stood free." if run["stranded_gpus"] < run["cramped_gpus"] else ""
    return f"It took {took} for {gpus}, {left}.{free}"


def _stall(period: Facts) -> str:
    fall = f"from {period['between_stalls_pct']:.0f}% to {period['in_stall_pct']:.0f}%"
    every, pause = format_period(period["period_s"]), format_period(period["stall_s"])
    return f"Every {every}, {ACTIVITY_NAMES[period['series']]} falls {fall} for {pause}"


def _memory(run: Facts) -> str:
    return f"it held at most {max(1, math.ceil(run['gpu_memory_peak_pct']))}% of the card's memory"
