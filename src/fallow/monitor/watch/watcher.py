"""Recording one command. Whatever happens to the recording, the command runs to its end."""

import os
import resource
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO

from fallow.model.samples.records import NS, Began, Ended, Record
from fallow.monitor.options import this_node
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.sampling.recorder import Recorder
from fallow.monitor.watch.census import CommandCensus
from fallow.monitor.watch.command import Command
from fallow.monitor.watch.profiler import Profiler
from fallow.monitor.watch.recording_file import RecordingFile
from fallow.monitor.watch.tasks import Task, cpus_on_node
from fallow.monitor.watch.traced import Opener
from fallow.system.shell import storable, variables_of

_LONGEST_DELAY_S = 5
_SEGMENT_NS = 3600 * NS


@dataclass(frozen=True)
class Outcome:
    """`status` is negative for a signal. `declined` says why probes are not in use, and `problem` what went wrong."""

    status: int
    declined: Mapping[str, str]
    problem: str | None


def record_command(
    words: Sequence[str],
    environment: Mapping[bytes, bytes],
    file: IO[bytes],
    options: SamplerOptions,
    task: Task | None,
    opener: Opener | None,
    *,
    pass_signals: bool,
) -> Outcome:
    command, variables = Command(words, environment), variables_of(environment)
    with command.passing_signals() if pass_signals else nullcontext():
        recording = Watcher(file, options, variables, task, opener)
        try:
            start_ns = time.monotonic_ns()
            command.start()
            recording.begin(command.pid, words, start_ns)
            status, usage = command.wait()
            recording.add([Ended(time.monotonic_ns(), status, usage.ru_utime + usage.ru_stime, _peak_mib(usage))])
        finally:
            recording.finish()
    return Outcome(status, recording.declined, recording.problem)


class Watcher:
    """The threads that record, and their file. A failure here never raises: it is kept in `problem`."""

    def __init__(
        self,
        file: IO[bytes],
        options: SamplerOptions,
        variables: Mapping[str, str],
        task: Task | None,
        opener: Opener | None,
        *,
        is_attached: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.declined: Mapping[str, str] = {}
        self._task, self._is_attached, self._cpus = task, is_attached, cpus_on_node(variables, task)
        self._file = RecordingFile(file)
        self._recorder: Recorder | None = None
        self._threads: list[threading.Thread] = []
        try:
            self._census = CommandCensus(variables, task, is_attached=is_attached)
            self._profiler = Profiler(self._census.family, opener, self._cpus, self.add)
            recorder = Recorder("watch", this_node(), options, self._census, self._file.write, _SEGMENT_NS.__le__)
            self._start(recorder.run, "the recording")
            self._recorder = recorder
            recorder.ready.wait(_LONGEST_DELAY_S)
        except Exception as error:
            self.problem = f"the recording could not start ({error})"

    def begin(self, pid: int, words: Sequence[str], start_ns: int) -> None:
        if not self._recorder:
            return
        self._census.follow(pid, start_ns)
        cpus = 0 if self._task and self._cpus and not self._task.first_on_node else self._cpus
        tasks = self._task.count if self._task else 1
        self.add([Began(tuple(map(storable, words)), start_ns, tasks, cpus, self._is_attached, os.cpu_count())])
        try:
            self._start(self._profiler.run, "the sampling of threads")
        except RuntimeError as error:
            self.problem = f"its threads could not be sampled ({error})"

    def add(self, records: Sequence[Record]) -> bool:
        # The lock may be held by a write that hangs, and the command's signals must not wait for that.
        if not (self._recorder and self._recorder.lock.acquire(timeout=2)):
            return False
        try:
            self._file.write(records)
        finally:
            self._recorder.lock.release()
        return True

    def finish(self) -> None:
        if not self._recorder:
            return
        self._profiler.stop()
        self._recorder.stop()
        deadline = time.monotonic() + _LONGEST_DELAY_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._census.claims.release()
        found = self._recorder.supervisor.found
        self.declined = found.declined
        if not (found.devices or found.declined):
            self.problem = self.problem or "the GPU driver never answered"
        if any(thread.is_alive() for thread in self._threads):
            self.problem = "the recording did not end in time"
            return
        self._file.finish()
        if self._file.error:
            self.problem = f"the recording could not be written to its end ({self._file.error})"

    def _start(self, work: Callable[[], None], name: str) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self.problem = f"{name} failed ({error!r})"

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._threads.append(thread)


def _peak_mib(usage: resource.struct_rusage) -> float | None:
    """The largest process's peak memory. None unless it passes ours, at which the kernel starts a child's count."""
    return usage.ru_maxrss / 1024 if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else None
