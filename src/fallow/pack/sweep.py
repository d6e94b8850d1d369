"""One worker of a sweep: running the commands that it can claim, on this node's GPUs."""

import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fallow.formats.commands import Command
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.units import counted, format_mib
from fallow.monitor.options import this_node
from fallow.monitor.watch.tasks import task_of
from fallow.pack.claims import Claims, joining
from fallow.pack.executor import Executor, RunningCommand, finding_gpus
from fallow.pack.gpu_use import Gpu
from fallow.pack.host import this_host
from fallow.pack.journal import Attempt, Journal
from fallow.pack.mps import find_control
from fallow.pack.options import PackOptions
from fallow.pack.others import Others
from fallow.pack.own_gpus import own_groups
from fallow.pack.results import Share
from fallow.pack.roster import DEAD_AFTER_S
from fallow.pack.scheduler import Limit, SweepScheduler
from fallow.sharing.interference import site_interference
from fallow.sharing.pairs import Pair
from fallow.system.shell import variables_of

_MOST_FAULTS, _CHECK_S = 3, 5
# Slurm signals a job's processes one by one, so a command can die of the signal before this process gets it.
_SLURMS_DELAY_S = 1


def is_over(last: Attempt | None, options: PackOptions) -> bool:
    """Whether a call that starts now leaves the command alone."""
    return last is not None and (last.outcome == "done" or (last.outcome == "failed" and not options.retry_failed))


def work_on(
    commands: Sequence[Command],
    folder: Path,
    options: PackOptions,
    environment: Mapping[bytes, bytes],
    pairs: Sequence[Pair],
    on_ready: Callable[[], None] = lambda: None,
) -> Share:
    """`on_ready` is called once signals are caught."""
    if options.mps:
        find_control()
    model, variables = site_interference("mps" if options.mps else "time-slicing", pairs), variables_of(environment)
    job = variables.get("SLURM_JOB_ID", "")
    with (
        finding_gpus(environment, options.settle_s, model) as executor,
        own_groups(executor.gpus, options.gpus_per_command, folder, job) as groups,
    ):
        on_ready()
        if not groups and task_of(variables):
            return Share(notices=(Notice("note", "Another of the step's tasks uses this node's GPUs."),))
        if not groups:
            raise InputError(f"another `fallow pack` is at work in {folder}, on these GPUs. Wait for it.")
        executor.use_only(groups)
        with joining(journal := Journal(folder), job) as claims:
            sweep = _Sweep(commands, journal, claims, executor, variables, options)
            if sweep.scheduler.has_waiting:
                with executor.opened(environment, folder / "mps" if options.mps else None, [claims.roster.lock]):
                    sweep.run()
            return sweep.share()


class _Sweep:
    def __init__(
        self,
        commands: Sequence[Command],
        journal: Journal,
        claims: Claims,
        executor: Executor,
        variables: Mapping[str, str],
        options: PackOptions,
    ) -> None:
        self._commands, self._journal, self._claims, self._executor = commands, journal, claims, executor
        self._host, self._others = this_host(variables), Others(journal, claims, self._is_over)
        self._delay_s = _SLURMS_DELAY_S * ("SLURM_JOB_ID" in variables)
        self._has_shards = "SLURM_SHARDS_ON_NODE" in variables
        for gpu in executor.gpus:
            gpu.takes_one |= self._has_shards
        task = task_of(variables)
        self._call = variables.get("SLURM_ARRAY_JOB_ID") or (task.step if task else claims.roster.name)
        # Each failure is retried once, however many workers were started to do so.
        self._retried = {
            key: last
            for key, (*_, last) in journal.attempts.items()
            if options.retry_failed and last.outcome == "failed" and last.call != self._call
        }
        new = [command for command in commands if command.key not in journal.attempts]
        self.scheduler = SweepScheduler(executor.gpus, new, self._host, options.max_per_gpu, self._claim)
        for command in reversed([c for c in commands if c.key in journal.attempts and not self._is_over(c)]):
            self._put_back(command)
        self._works_s: list[tuple[int, float]] = []
        self._faults, self._reruns = Counter[str](), Counter[str]()
        self._most_at_once = self._left_processes = self._lost = 0
        self._checked, self._ended = 0.0, Counter[str]()

    def run(self) -> None:
        executor, scheduler, ended = self._executor, self.scheduler, deque[RunningCommand]()
        while (
            executor.runs or ended or ((scheduler.has_waiting or self._others.are_awaited) and not executor.stopped_by)
        ):
            for tenant, gpu in scheduler.place(time.monotonic()) if executor.is_ready else ():
                executor.start(tenant, gpu, self._journal.log_of(tenant.command))
                self._most_at_once = max(self._most_at_once, len(gpu.tenants))
            self._check()
            self._tell()
            for run in executor.step():
                self._take(run)
                ended.append(run)
            while ended and (executor.stopped_by or time.monotonic() >= (ended[0].ended or 0) + self._delay_s):
                self._record(ended.popleft())
            has_room = not scheduler.has_waiting
            for command in self._others.freed(has_room=has_room, is_idle=has_room and not executor.runs):
                self._put_back(command)

    def share(self) -> Share:
        executor, held_back_s = self._executor, self.scheduler.held_back_s
        gpus = [gpu for gpu in executor.gpus if gpu.was_used or not gpu.is_taken] or executor.gpus
        used = [own for gpu in gpus for own in (gpu, *executor.companions[gpu])]
        return Share(
            gpus=len(used),
            lanes=len(gpus),
            most_per_gpu=self._most_at_once,
            reruns=self._reruns.total(),
            mps_restarts=executor.mps_restarts,
            signal=executor.signal_name,
            held_back_s=dict(held_back_s),
            works_s=tuple(self._works_s),
            notices=tuple(self._notices(used, max(held_back_s, key=held_back_s.__getitem__, default=None))),
        )

    def _is_over(self, command: Command) -> bool:
        last = self._journal.last(command.key)
        return last is not None and last.outcome in ("done", "failed") and last != self._retried.get(command.key)

    def _claim(self, command: Command) -> bool:
        if self._is_over(command):
            return False
        if not (is_ours := self._claims.take(command.key)):
            self._others.add(command)
        return is_ours

    def _put_back(self, command: Command) -> None:
        last = self._journal.last(command.key)
        self.scheduler.put_back(command, alone=last is not None and last.outcome == "crowded")

    def _check(self) -> None:
        """Counts all workers' results. A worker that was taken for dead, as when suspended, ends what it has lost."""
        if time.monotonic() - self._checked >= _CHECK_S:
            self._checked = time.monotonic()
            self._ended = Counter(self._journal.attempts[c.key][-1].outcome for c in self._commands if self._is_over(c))
            runs = [run for run in self._executor.runs if not run.outcome]
            self._executor.abandon([run for run in runs if self._claims.is_lost(run.tenant.command.key)])

    def _notices(self, gpus: Sequence[Gpu], limit: Limit | None) -> Iterator[Notice]:
        if spared := [device for device in self._executor.devices if device not in [gpu.device for gpu in gpus]]:
            text = f"Left alone: {counted(len(spared), 'GPU')} that other work was using, or that did not answer."
            if len(gpus) > len(self._executor.gpus):
                text = f"Left alone: {counted(len(spared), 'GPU')} that did not make up a free group."
            yield Notice("note", text, tuple(device.uuid for device in spared))
        if self._lost:
            lost = counted(self._lost, "command")
            text = f"This worker was not heard of for {DEAD_AFTER_S} s, so others took over {lost}."
            yield Notice("warning", text)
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
        if (turn := self._claims.end(command.key)) is None:
            self._lost += 1
            self._others.add(command)
            return
        self._journal.add(
            Attempt(
                key=command.key,
                command=command.text,
                outcome=outcome,
                exit_status=run.exit_status,
                start=run.child.start,
                run_s=round(run.ended - tenant.started, 3),
                node=this_node(),
                gpu_uuid=self._executor.uuids(run.gpu),
                most_neighbours=tenant.most_neighbours,
                memory_peak_mib=round(tenant.peak_mib) or None,
                busy_pct=round(100 * tenant.needs.busy, 1) if tenant.is_known and tenant.arrived else None,
                log=f"logs/{run.child.log.name}",
                turn=turn,
                call=self._call,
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
