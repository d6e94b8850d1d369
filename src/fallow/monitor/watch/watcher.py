"""Recording one command. Whatever happens to the recording, the command runs to its end."""

import resource
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO

from fallow.model.samples.records import NS, Began, Ended, Record
from fallow.monitor.options import this_node
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.sampling.recorder import Recorder
from fallow.monitor.watch.census import CommandCensus
from fallow.monitor.watch.command import Command
from fallow.monitor.watch.recording_file import RecordingFile
from fallow.monitor.watch.tasks import Task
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
    *,
    pass_signals: bool,
) -> Outcome:
    command = Command(words, environment)
    with command.passing_signals() if pass_signals else nullcontext():
        recording = _Recording(file, options, variables_of(environment), task)
        try:
            start_ns = time.monotonic_ns()
            command.start()
            recording.begin(command.pid, Began(tuple(map(storable, words)), start_ns, task.count if task else 1))
            status, usage = command.wait()
            recording.add(Ended(time.monotonic_ns(), status, usage.ru_utime + usage.ru_stime, _peak_mib(usage)))
        finally:
            recording.finish()
    return Outcome(status, recording.declined, recording.problem)


class _Recording:
    """The recorder's thread and file. A failure here never raises: it is kept in `problem`."""

    def __init__(self, file: IO[bytes], options: SamplerOptions, variables: dict[str, str], task: Task | None) -> None:
        self.problem: str | None = None
        self.declined: Mapping[str, str] = {}
        self._file = RecordingFile(file)
        self._recorder: Recorder | None = None
        try:
            self._census = CommandCensus(variables, task)
            recorder = Recorder("watch", this_node(), options, self._census, self._file.write, _SEGMENT_NS.__le__)
            self._thread = threading.Thread(target=self._run, args=(recorder,), daemon=True)
            self._thread.start()
            self._recorder = recorder
            recorder.ready.wait(_LONGEST_DELAY_S)
        except Exception as error:
            self.problem = f"the recording could not start ({error})"

    def begin(self, pid: int, began: Began) -> None:
        if self._recorder:
            self._census.follow(pid, began.start_ns)
            self.add(began)

    def add(self, record: Record) -> None:
        # The lock may be held by a write that hangs, and the command's signals must not wait for that.
        if self._recorder and self._recorder.lock.acquire(timeout=2):
            try:
                self._file.write([record])
            finally:
                self._recorder.lock.release()

    def finish(self) -> None:
        if not self._recorder:
            return
        self._recorder.stop()
        self._thread.join(_LONGEST_DELAY_S)
        self._census.claims.release()
        found = self._recorder.supervisor.found
        self.declined = found.declined
        if not (found.devices or found.declined):
            self.problem = self.problem or "the GPU driver never answered"
        if self._thread.is_alive():
            self.problem = "the recording did not end in time"
            return
        self._file.finish()
        if self._file.error:
            self.problem = f"the recording could not be written to its end ({self._file.error})"

    def _run(self, recorder: Recorder) -> None:
        try:
            recorder.run()
        except Exception as error:
            self.problem = f"the recording failed ({error!r})"


def _peak_mib(usage: resource.struct_rusage) -> float | None:
    """The largest process's peak memory. None unless it passes ours, at which the kernel starts a child's count."""
    return usage.ru_maxrss / 1024 if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else None
