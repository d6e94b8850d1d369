"""The results of a sweep."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from fallow.formats.commands import Command
from fallow.model.notices import Notice
from fallow.model.units import counted
from fallow.pack.journal import Attempt, Journal
from fallow.pack.scheduler import Limit

State = Literal["done", "failed", "unfinished"]


@dataclass(frozen=True)
class PackedCommand:
    """One command's result. The figures are those of its last attempt."""

    line: int
    command: str
    state: State = "unfinished"
    exit_status: int | None = None
    attempts: int = 0
    start: datetime | None = None
    run_s: float | None = None
    gpu_uuid: str | None = None
    most_neighbours: int | None = None
    memory_peak_mib: int | None = None
    busy_pct: float | None = None
    log: str | None = None
    node: str | None = None


@dataclass(frozen=True)
class Packed:
    """docs/output.md describes each field. `in_turn_s`, and what follows from it, is an estimate."""

    out: str
    done: int
    failed: int
    unfinished: int
    finished_earlier: int
    signal: str | None
    gpus: int
    most_per_gpu: int
    limited_by: Limit | None
    reruns: int
    mps_restarts: int
    wall_s: float
    in_turn_s: float | None
    saved_s: float | None
    speedup: float | None
    basis: Literal["simulated"]
    commands: tuple[PackedCommand, ...]
    notices: tuple[Notice, ...]


@dataclass(frozen=True)
class Share:
    """What one worker did. `works_s` has each run's line and its time alone, and `lanes` counts its groups of GPUs."""

    gpus: int = 0
    lanes: int = 0
    most_per_gpu: int = 0
    reruns: int = 0
    mps_restarts: int = 0
    signal: str | None = None
    held_back_s: dict[Limit, float] = field(default_factory=dict)
    works_s: tuple[tuple[int, float], ...] = ()
    notices: tuple[Notice, ...] = ()


def _was_taken_over(attempts: Sequence[Attempt]) -> bool:
    """A run that is recorded takes two turns, and one that is lost takes one."""
    turns = [attempt.turn for attempt in attempts if attempt.turn]
    return max(turns, default=0) > 2 * len(turns)


def summed_up(
    commands: Sequence[Command], journal: Journal, shares: Sequence[Share], finished_earlier: int, wall_s: float
) -> Packed:
    """For `in_turn_s`, each GPU runs one command at a time, in the file's order."""
    free_at, works_s = [0.0] * sum(own.lanes for own in shares), sorted(work for own in shares for work in own.works_s)
    for _, work_s in works_s:
        heapq.heapreplace(free_at, free_at[0] + work_s)
    in_turn_s = max(free_at) if works_s else None
    rows = tuple(_packed_command(command, journal) for command in commands)
    states, held_back_s = Counter(row.state for row in rows), defaultdict[Limit, float](float)
    for limit, seconds in (item for own in shares for item in own.held_back_s.items()):
        held_back_s[limit] += seconds
    notices = [notice for own in shares for notice in own.notices]
    if journal.damaged_lines:
        lines = counted(journal.damaged_lines, "line")
        notices.insert(
            0, Notice("warning", f"{lines} of the journal could not be read, so a command may have run twice.")
        )
    if taken_over := sum(_was_taken_over(journal.attempts.get(command.key, ())) for command in commands):
        text = (
            f"{counted(taken_over, 'command')} had to start again, because a worker ended without recording that run."
        )
        notices.append(Notice("note", text))
    if works_s and (others := states["done"] + states["failed"] - finished_earlier - len(dict(works_s))) > 0:
        notices.append(
            Notice("note", f"Other workers ran {counted(others, 'command')}. The time and the GPUs are this one's.")
        )
    return Packed(
        out=str(journal.folder),
        done=states["done"],
        failed=states["failed"],
        unfinished=states["unfinished"],
        finished_earlier=finished_earlier,
        signal=next((own.signal for own in shares if own.signal), None),
        gpus=sum(own.gpus for own in shares),
        most_per_gpu=max((own.most_per_gpu for own in shares), default=0),
        limited_by=max(held_back_s, key=held_back_s.__getitem__, default=None),
        reruns=sum(own.reruns for own in shares),
        mps_restarts=sum(own.mps_restarts for own in shares),
        wall_s=wall_s,
        in_turn_s=in_turn_s,
        saved_s=in_turn_s and in_turn_s - wall_s,
        speedup=in_turn_s and in_turn_s / wall_s,
        basis="simulated",
        commands=rows,
        notices=tuple(dict.fromkeys(notices)),
    )


def _packed_command(command: Command, journal: Journal) -> PackedCommand:
    if not (attempts := journal.attempts.get(command.key)):
        return PackedCommand(command.line, command.text)
    last = attempts[-1]
    state: State = "done" if last.outcome == "done" else "failed" if last.outcome == "failed" else "unfinished"
    return PackedCommand(
        line=command.line,
        command=command.text,
        state=state,
        exit_status=None if state == "unfinished" else last.exit_status,
        attempts=len(attempts),
        start=last.start,
        run_s=last.run_s,
        gpu_uuid=last.gpu_uuid,
        most_neighbours=last.most_neighbours,
        memory_peak_mib=last.memory_peak_mib,
        busy_pct=last.busy_pct,
        log=str(Path(journal.folder, last.log)),
        node=last.node,
    )
