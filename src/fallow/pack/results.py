"""The results of a sweep."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from fallow.formats.commands import Command
from fallow.model.notices import Notice
from fallow.model.samples.devices import Device
from fallow.model.units import counted, format_mib
from fallow.pack.gpu_use import Card
from fallow.pack.host import Host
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


@dataclass(frozen=True)
class Effort:
    """What one call of `fallow pack` did, beyond what the journal has."""

    wall_s: float
    in_turn_s: float | None
    earlier: int
    reruns: Counter[str]
    mps_restarts: int
    most_at_once: int
    held_back_s: Mapping[Limit, float]
    cards: Sequence[Card]
    spared: Sequence[Device]
    has_shards: bool
    left_processes: int
    host: Host
    signal: str | None


def summarise(commands: Sequence[Command], journal: Journal, effort: Effort) -> Packed:
    rows = tuple(_row(command, journal) for command in commands)
    states, in_turn_s = Counter(row.state for row in rows), effort.in_turn_s
    limit = max(effort.held_back_s, key=effort.held_back_s.__getitem__, default=None)
    return Packed(
        out=str(journal.folder),
        done=states["done"],
        failed=states["failed"],
        unfinished=states["unfinished"],
        finished_earlier=effort.earlier,
        signal=effort.signal,
        gpus=len(effort.cards),
        most_per_gpu=effort.most_at_once,
        limited_by=limit,
        reruns=effort.reruns.total(),
        mps_restarts=effort.mps_restarts,
        wall_s=effort.wall_s,
        in_turn_s=in_turn_s,
        saved_s=in_turn_s and in_turn_s - effort.wall_s,
        speedup=in_turn_s and in_turn_s / effort.wall_s,
        basis="simulated",
        commands=rows,
        notices=tuple(_notices(effort, limit, journal)),
    )


def _row(command: Command, journal: Journal) -> PackedCommand:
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


def _notices(effort: Effort, limit: Limit | None, journal: Journal) -> Iterator[Notice]:
    if journal.damaged_lines:
        lines = counted(journal.damaged_lines, "line")
        yield Notice("warning", f"{lines} of the journal could not be read, so a command may have run twice.")
    if effort.spared:
        text = f"Left alone: {counted(len(effort.spared), 'GPU')} that other work was using, or that did not answer."
        yield Notice("note", text, tuple(device.uuid for device in effort.spared))
    if effort.has_shards:
        text = "This job has shards of a GPU that others use too, so it ran one command at a time. Ask for a whole GPU."
        yield Notice("warning", text)
    if effort.left_processes:
        yield Notice("warning", f"{counted(effort.left_processes, 'command')} left processes behind, which were ended.")
    if effort.reruns["card_taken"]:
        yield Notice("warning", "A GPU refused a second process, as in exclusive mode, so it ran one. Try --mps.")
    if any(card.others.busy is None for card in effort.cards):
        yield Notice("note", "A MIG slice does not say how busy it is, so it runs one command at a time.")
    if count := effort.reruns["crowded"]:
        text = f"{counted(count, 'command')} failed beside others, perhaps for want of memory, and got a GPU alone."
        yield Notice("note", text)
    if count := effort.reruns["mps_fault"]:
        yield Notice("warning", f"MPS faulted, and {counted(count, 'run')} on its GPU had to begin again.")
    if limit == "cpus":
        yield Notice("note", f"More would have fitted with more CPUs than {effort.host.cores:g}.")
    if limit == "host_memory":
        yield Notice("note", f"More would have fitted with more host memory than {format_mib(effort.host.memory_mib)}.")
