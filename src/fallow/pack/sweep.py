"""Running a sweep's commands, and summing up how it went."""

import heapq
import signal
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fallow.formats.commands import Command
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.units import counted, format_mib
from fallow.monitor.options import this_node
from fallow.pack.executor import Executor, RunningCommand, finding_gpus
from fallow.pack.gpu_use import Gpu
from fallow.pack.host import this_host
from fallow.pack.journal import Attempt, Journal
from fallow.pack.mps import MOST_CLIENTS, find_control
from fallow.pack.results import Packed, packed_command
from fallow.pack.scheduler import Limit, SweepScheduler
from fallow.sharing.interference import site_interference
from fallow.sharing.pairs import Pair
from fallow.system.shell import variables_of

_MOST_FAULTS = 3
# Slurm signals a job's processes one by one, so a command can die of the signal before this process gets it.
_SLURMS_DELAY_S = 1


@dataclass(frozen=True)
class PackOptions:
    """`out` holds the logs and the journal. A command is measured over `settle_s` in which its memory does not grow."""

    out: Path | None = None
    mps: bool = False
    retry_failed: bool = False
    max_per_gpu: int = 32
    settle_s: float = 3

    def __post_init__(self) -> None:
        most = MOST_CLIENTS if self.mps else 1024
        if not 1 <= self.max_per_gpu <= most:
            raise InputError(f"--max-per-gpu must be from 1 to {most}, not {self.max_per_gpu}.")


def run_sweep(
    commands: Sequence[Command],
    folder: Path,
    options: PackOptions,
    environment: Mapping[bytes, bytes],
    pairs: Sequence[Pair],
) -> Packed:
    began = time.monotonic()
    if options.mps:
        find_control()
    model = site_interference("mps" if options.mps else "time-slicing", pairs)
    with finding_gpus(environment, options.settle_s, model) as executor, closing(Journal(folder)) as journal:
        sweep = _Sweep(commands, journal, executor, variables_of(environment), options)
        if sweep.scheduler.has_waiting:
            with executor.opened(environment, folder / "mps" if options.mps else None, [journal.lock]):
                sweep.run()
        return sweep.summary(time.monotonic() - began)


class _Sweep:
    def __init__(
        self,
        commands: Sequence[Command],
        journal: Journal,
        executor: Executor,
        variables: Mapping[str, str],
        options: PackOptions,
    ) -> None:
        self._commands, self._journal, self._executor = commands, journal, executor
        self._host = this_host(variables)
        self._delay_s = _SLURMS_DELAY_S * ("SLURM_JOB_ID" in variables)
        self._has_shards = "SLURM_SHARDS_ON_NODE" in variables
        for gpu in executor.gpus:
            gpu.takes_one |= self._has_shards
        last = {key: attempts[-1].outcome for key, attempts in journal.attempts.items()}
        final = ("done",) if options.retry_failed else ("done", "failed")
        self._ended = Counter(last[c.key] for c in commands if last.get(c.key) in final)
        self._earlier = self._ended.total()
        new = [command for command in commands if command.key not in last]
        self.scheduler = SweepScheduler(executor.gpus, new, self._host, options.max_per_gpu)
        for command in reversed([c for c in commands if c.key in last and last[c.key] not in final]):
            self.scheduler.put_back(command, alone=last[command.key] == "crowded")
        self._works_s: list[tuple[int, float]] = []
        self._faults, self._reruns = Counter[str](), Counter[str]()
        self._most_at_once = self._left_processes = 0

    def run(self) -> None:
        executor, ended = self._executor, deque[RunningCommand]()
        while executor.runs or ended or (self.scheduler.has_waiting and not executor.stopped_by):
            for tenant, gpu in self.scheduler.place(time.monotonic()) if executor.is_ready else ():
                executor.start(tenant, gpu, self._journal.log_of(tenant.command))
                self._most_at_once = max(self._most_at_once, len(gpu.tenants))
            self._tell()
            for run in executor.step():
                self._take(run)
                ended.append(run)
            while ended and (executor.stopped_by or time.monotonic() >= (ended[0].ended or 0) + self._delay_s):
                self._record(ended.popleft())

    def summary(self, wall_s: float) -> Packed:
        """The sweep's totals. For `in_turn_s`, each GPU runs one command at a time, in the file's order."""
        gpus = [gpu for gpu in self._executor.gpus if gpu.was_used or not gpu.is_taken] or self._executor.gpus
        free_at = [0.0] * len(gpus)
        for _, work_s in sorted(self._works_s):
            heapq.heapreplace(free_at, free_at[0] + work_s)
        in_turn_s = max(free_at) if self._works_s else None
        rows = tuple(packed_command(command, self._journal) for command in self._commands)
        states = Counter(row.state for row in rows)
        limit = max(self.scheduler.held_back_s, key=self.scheduler.held_back_s.__getitem__, default=None)
        return Packed(
            out=str(self._journal.folder),
            done=states["done"],
            failed=states["failed"],
            unfinished=states["unfinished"],
            finished_earlier=self._earlier,
            signal=self._executor.signal_name,
            gpus=len(gpus),
            most_per_gpu=self._most_at_once,
            limited_by=limit,
            reruns=self._reruns.total(),
            mps_restarts=self._executor.mps_restarts,
            wall_s=wall_s,
            in_turn_s=in_turn_s,
            saved_s=in_turn_s and in_turn_s - wall_s,
            speedup=in_turn_s and in_turn_s / wall_s,
            basis="simulated",
            commands=rows,
            notices=tuple(self._notices(gpus, limit)),
        )

    def _notices(self, gpus: Sequence[Gpu], limit: Limit | None) -> Iterator[Notice]:
        if self._journal.damaged_lines:
            lines = counted(self._journal.damaged_lines, "line")
            yield Notice("warning", f"{lines} of the journal could not be read, so a command may have run twice.")
        if spared := [device for device in self._executor.devices if device not in [gpu.device for gpu in gpus]]:
            text = f"Left alone: {counted(len(spared), 'GPU')} that other work was using, or that did not answer."
            yield Notice("note", text, tuple(device.uuid for device in spared))
        if self._has_shards:
            text = "This job has shards of a GPU that others use too, so it ran one command at a time."
            yield Notice("warning", f"{text} Ask for a whole GPU.")
        if count := self._left_processes:
            yield Notice("warning", f"{counted(count, 'command')} left processes behind, which were ended.")
        if self._reruns["card_taken"]:
            yield Notice("warning", "A GPU refused a second process, as in exclusive mode, so it ran one. Try --mps.")
        if any(gpu.others.busy is None for gpu in gpus):
            yield Notice("note", "A MIG slice does not say how busy it is, so it runs one command at a time.")
        if count := self._reruns["crowded"]:
            failed = counted(count, "command")
            yield Notice("note", f"{failed} failed beside others, perhaps for want of memory, and got a GPU alone.")
        if count := self._reruns["mps_fault"]:
            yield Notice("warning", f"MPS faulted, and {counted(count, 'run')} on its GPU had to begin again.")
        if limit == "cpus":
            yield Notice("note", f"More would have fitted with more CPUs than {self._host.cores:g}.")
        if limit == "host_memory":
            memory = format_mib(self._host.memory_mib)
            yield Notice("note", f"More would have fitted with more host memory than {memory}.")

    def _take(self, run: RunningCommand) -> None:
        """Tell the scheduler of a run's end at once, even if the journal's entry is delayed."""
        run.gpu.takes_one |= run.outcome == "card_taken"
        if run.outcome in ("done", "failed"):
            self.scheduler.learn(run.tenant)

    def _record(self, run: RunningCommand) -> None:
        tenant, command, outcome = run.tenant, run.tenant.command, run.outcome
        assert outcome and run.ended
        self._faults[command.key] += outcome == "mps_fault"
        self._left_processes += run.left_processes
        if self._delay_s and self._executor.stopped_by not in (None, signal.SIGINT):
            outcome = "interrupted"
        elif self._faults[command.key] >= _MOST_FAULTS and outcome == "mps_fault":
            outcome = "failed"
        self._journal.add(
            Attempt(
                key=command.key,
                command=command.text,
                outcome=outcome,
                exit_status=run.exit_status,
                start=run.child.start,
                run_s=round(run.ended - tenant.started, 3),
                node=this_node(),
                gpu_uuid=run.gpu.device.uuid,
                most_neighbours=tenant.most_neighbours,
                memory_peak_mib=round(tenant.peak_mib) or None,
                busy_pct=round(100 * tenant.needs.busy, 1) if tenant.is_known and tenant.arrived else None,
                log=f"logs/{run.child.log.name}",
            )
        )
        if outcome in ("done", "failed", "interrupted"):
            self._works_s.append((command.line, tenant.work_s * (outcome != "interrupted")))
            self._ended[outcome] += 1
            return
        self._reruns[outcome] += 1
        # An MPS fault does not name its cause. Commands that died of it rerun alone, as does one that is hit twice.
        alone = outcome != "mps_fault" or run.is_suspect or self._faults[command.key] > 1
        self.scheduler.put_back(command, alone=alone)

    def _tell(self) -> None:
        executor, done, failed = self._executor, self._ended["done"], self._ended["failed"]
        busy_pct = 100 * sum(gpu.recent_busy for gpu in executor.gpus) / len(executor.gpus)
        held = format_mib(sum(gpu.memory_mib for gpu in executor.gpus))
        text = f"{len(executor.runs)} running (GPU {busy_pct:.0f}% busy, {held}), {done} of {len(self._commands)} done"
        text += f", {failed} failed" if failed else ""
        # A closed terminal must not stop the work.
        with suppress(OSError):
            if executor.stopped_by:
                report_progress(f"Ending {counted(len(executor.runs), 'command')}")
            else:
                report_progress(text, (done + failed) / len(self._commands))
