"""The results of a sweep."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from fallow.formats.commands import Command
from fallow.model.notices import Notice
from fallow.pack.journal import Journal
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


def packed_command(command: Command, journal: Journal) -> PackedCommand:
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
    )
