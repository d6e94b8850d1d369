"""A sweep's results and measured pairs, for the terminal."""

from collections.abc import Sequence

import polars as pl

from fallow.model.units import counted
from fallow.pack.results import Packed, PackedCommand
from fallow.pack.scheduler import Limit
from fallow.report.render.figures import duration, percent, size
from fallow.report.render.output import frame_table
from fallow.sharing.pairs import Pair

_MOST_ROWS = 40
_LIMITS: dict[Limit, str] = {
    "learning": "the wait to measure each new command",
    "gpu_time": "the GPU's time",
    "gpu_memory": "the GPU's memory",
    "cpus": "the CPUs",
    "host_memory": "the host's memory",
    "max_per_gpu": "--max-per-gpu",
    "alone": "commands that had to have their GPUs to themselves",
}


def packed_summary(packed: Packed) -> str:
    """The summary of a sweep. A long sweep's table lists only the commands that failed."""
    failed = [row for row in packed.commands if row.state == "failed"]
    rows = packed.commands if len(packed.commands) <= _MOST_ROWS else failed[:_MOST_ROWS]
    lines = ["".join(_table(rows))] if rows else []
    counts = {"done": packed.done, "failed": packed.failed, "unfinished": packed.unfinished}
    tally = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    earlier = f" {packed.finished_earlier:,} had finished before." if packed.finished_earlier else ""
    lines.append(f"{counted(len(packed.commands), 'command')}: {tally}.{earlier}")
    if packed.most_per_gpu:
        limit = f", held back mostly by {_LIMITS[packed.limited_by]}" if packed.limited_by else ""
        most = f"Up to {packed.most_per_gpu} ran at once" if packed.most_per_gpu > 1 else "One ran at a time"
        lines.append(f"{most} on a GPU{limit}.")
    lines.append(f"Logs: {packed.out}/logs" + (f" (the first failure's is {failed[0].log})" if failed else ""))
    if packed.unfinished and packed.signal:
        lines.append(f"Stopped by {packed.signal}. Run the same command to go on.")
    elif packed.unfinished:
        lines.append("Other workers had the unfinished ones. If they do not finish them, run the same command again.")
    if failed:
        lines.append("Add --retry-failed to run those that failed again.")
    if packed.in_turn_s is not None and not packed.unfinished:
        lines.append(_saving(packed))
    elif packed.finished_earlier == len(packed.commands):
        lines.append(f"Nothing was left to run. To begin again, remove {packed.out}.")
    return "\n".join(lines) + "\n"


def pair_table(pairs: Sequence[Pair]) -> str:
    rows = [
        {"speed": f"{speed:.2f}", "busy alone": percent(busy_pct), "command": _tail(own), "beside": _tail(other)}
        for p in pairs
        for own, other, busy_pct, speed in ((p.a, p.b, p.a_busy_pct, p.a_speed), (p.b, p.a, p.b_busy_pct, p.b_speed))
    ]
    return "".join(frame_table(pl.DataFrame(rows), right=("speed", "busy alone")))


def _table(rows: Sequence[PackedCommand]) -> list[str]:
    cells = [
        {
            "line": row.line,
            "state": f"exit {row.exit_status}" if row.state == "failed" else row.state,
            "runs": row.attempts,
            "time": duration(row.run_s),
            "busy": percent(row.busy_pct),
            "memory": size(row.memory_peak_mib),
            "command": row.command if len(row.command) <= 70 else f"{row.command[:24]}…{row.command[-45:]}",
        }
        for row in rows
    ]
    return list(frame_table(pl.DataFrame(cells), right=("time", "busy", "memory")))


def _tail(command: str) -> str:
    """Shortens a command to its end, which is where the commands of a sweep differ."""
    return command if len(command) <= 36 else f"…{command[-35:]}"


def _saving(packed: Packed) -> str:
    took = f"This took {duration(packed.wall_s)} on {counted(packed.gpus, 'GPU')}."
    if packed.most_per_gpu == 1:
        return f"{took} No GPU was shared, so no time was saved."
    in_turn = f"One at a time on each would take about {duration(packed.in_turn_s)} (a model's estimate)"
    if (packed.speedup or 0) < 1.05:
        return f"{took} {in_turn}: no time was saved."
    return f"{took} {in_turn}: {duration(packed.saved_s)} saved, {packed.speedup:.1f} times as fast."
