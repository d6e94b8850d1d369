"""Measuring how a site's own programs slow each other."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from fallow.formats.commands import Command
from fallow.model.errors import FallowError, InputError
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.pack.executor import Executor, RunningCommand, finding_gpus
from fallow.pack.gpu_use import Gpu
from fallow.pack.mps import find_control
from fallow.pack.tenants import MEMORY_MARGIN, CommandNeeds, Tenant
from fallow.sharing.interference import site_interference
from fallow.sharing.pairs import Method, Pair

_MOST_COMMANDS = 16
_SHORTEST_S = 2
# The less two commands overlap, the more the errors in their solo times distort their speeds.
_LEAST_OVERLAP = 0.25
_FASTEST = 1.25


@dataclass(frozen=True)
class _Span:
    """The time from a command's first work on the GPU to its end."""

    start: float
    end: float

    @property
    def length_s(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class _Alone:
    command: Command
    work_s: float
    lag_s: float
    busy_pct: float
    memory_mib: float


def measure_pairs(
    commands: Sequence[Command], method: Method, environment: Mapping[bytes, bytes], keep: Callable[[Pair], None]
) -> tuple[list[Notice], str | None]:
    """Run each command alone and each pair together, on one GPU. Returns notices, and any signal that stopped it."""
    commands = list({command.script: command for command in reversed(commands)}.values())[::-1]
    if not 2 <= len(commands) <= _MOST_COMMANDS:
        raise InputError(f"calibrate runs every pair, so give it from 2 to {_MOST_COMMANDS} different commands.")
    if method == "mps":
        find_control()
    with (
        finding_gpus(environment, 1, site_interference(method, ())) as executor,
        tempfile.TemporaryDirectory() as logs,
    ):
        executor.gpus = [min(executor.gpus, key=lambda gpu: (gpu.others.busy or 0, gpu.others.memory_mib))]
        others = executor.gpus[0].others
        if others.busy is None or others.busy > 0.02:
            raise InputError("calibrate needs a whole GPU on which nothing else runs.")
        with executor.opened(environment, Path(logs) if method == "mps" else None):
            bench = _Bench(executor, method, Path(logs), len(commands) * (len(commands) + 1) // 2)
            with suppress(_Stopped):
                for a, b in combinations([bench.alone(command) for command in commands], 2):
                    if pair := bench.together(a, b):
                        keep(pair)
        return bench.notices, executor.signal_name


class _Stopped(Exception):
    pass


class _Bench:
    def __init__(self, executor: Executor, method: Method, logs: Path, rounds: int) -> None:
        self._executor, self._method, self._logs, self._rounds = executor, method, logs, rounds
        self._gpu: Gpu = executor.gpus[0]
        self._round = 0
        self._began_work: float | None = None
        self.notices: list[Notice] = []

    def alone(self, command: Command) -> _Alone:
        (run,) = self._run(command)
        if run.outcome != "done":
            last = run.child.tail().decode(errors="replace").strip().rpartition("\n")[2][-200:]
            raise FallowError(f"line {command.line} failed by itself, with exit status {run.exit_status}. {last}")
        tenant, began = run.tenant, self._began_work
        if tenant.arrived is None or began is None or run.ended is None or run.ended - began < _SHORTEST_S:
            raise InputError(f"line {command.line} worked the GPU for under {_SHORTEST_S} s. Make it 20 s or more.")
        work_s = run.ended - began
        return _Alone(command, work_s, began - tenant.arrived, min(100, 100 * tenant.busy_s / work_s), tenant.peak_mib)

    def together(self, a: _Alone, b: _Alone) -> Pair | None:
        """Measure both commands' speeds while they overlap. Outside the overlap, each is taken to run at full speed."""
        if MEMORY_MARGIN * (a.memory_mib + b.memory_mib) > self._gpu.free_mib:
            self._round += 1
            return self._skip(a, b, "they would not fit the GPU's memory together")
        runs = self._run(a.command, b.command)
        spans = [
            _Span(run.tenant.arrived + alone.lag_s, run.ended)
            for run, alone in zip(runs, (a, b), strict=True)
            if run.outcome == "done" and run.tenant.arrived and run.ended
        ]
        if len(spans) < 2:
            return self._skip(a, b, "one failed beside the other")
        both_s = min(span.end for span in spans) - max(span.start for span in spans)
        if both_s < _LEAST_OVERLAP * max(a.work_s, b.work_s):
            return self._skip(a, b, "they worked together too briefly. Give them about the same length")
        speeds = [1 - (span.length_s - alone.work_s) / both_s for span, alone in zip(spans, (a, b), strict=True)]
        if not all(0.01 < speed <= _FASTEST for speed in speeds):
            return self._skip(a, b, "their run times vary too much. Each must do the same work every time")
        return Pair(
            method=self._method,
            gpu_model=self._gpu.device.model or "",
            a=a.command.text,
            b=b.command.text,
            a_busy_pct=round(a.busy_pct, 1),
            b_busy_pct=round(b.busy_pct, 1),
            a_speed=round(speeds[0], 3),
            b_speed=round(speeds[1], 3),
        )

    def _skip(self, a: _Alone, b: _Alone, reason: str) -> Pair | None:
        self.notices.append(Notice("warning", f"Lines {a.command.line} and {b.command.line} are left out: {reason}."))
        return None

    def _run(self, *commands: Command) -> list[RunningCommand]:
        """Run the commands together, after a pause: the GPU's reported busy time lags behind the previous work."""
        executor, gpu, runs, self._began_work = self._executor, self._gpu, [], None
        rested = time.monotonic() + 0.5
        while time.monotonic() < rested and not executor.stopped_by:
            executor.step()
        for command in () if executor.stopped_by else commands:
            gpu.join(tenant := Tenant(command, CommandNeeds(0, 0, 0, 0), time.monotonic()))
            runs.append(executor.start(tenant, gpu, self._logs / f"{self._round}-{command.line}.log"))
        lines = " and ".join(f"line {command.line}" for command in commands)
        while executor.runs:
            with suppress(OSError):
                report_progress(f"Measuring {lines}", self._round / self._rounds)
            executor.step()
            if self._began_work is None and runs[0].tenant.arrived is not None and gpu.recent_busy > 0:
                self._began_work = time.monotonic()
        if executor.stopped_by:
            raise _Stopped
        self._round += 1
        return runs
