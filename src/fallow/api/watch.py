"""Watching one command. Polars loads only when the command has ended, so that it takes none of a job's memory."""

import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from fallow.config import Thresholds, load_settings
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.notices import Notice
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.watch.attached import Target, record_process
from fallow.monitor.watch.sidecar import Sidecar
from fallow.monitor.watch.tasks import Meeting, task_of
from fallow.monitor.watch.traced import open_memory
from fallow.monitor.watch.watcher import Outcome, record_command
from fallow.system.access import privately
from fallow.system.checksummed_records import is_recording
from fallow.system.files import check_writable, file_in_memory, keep_aside, replacing
from fallow.system.shell import variables_of

if TYPE_CHECKING:
    from fallow.analysis.job.watched import Watched

_FOLLOW_EVERY_S = 2


@dataclass(frozen=True)
class WatchOptions:
    """`record` keeps every sample in that file. Tasks that srun starts are summarised together, unless `alone`."""

    record: Path | None = None
    alone: bool = False
    stacks: bool = True
    sampler: SamplerOptions = field(default_factory=SamplerOptions)


class Watch:
    """Runs a command, and then summarises it. Once the command has started, only the summary can fail."""

    def __init__(self, options: WatchOptions, environment: Mapping[bytes, bytes], outputs: Sequence[Path] = ()) -> None:
        self._options, self._environment = options, environment
        self._variables = variables_of(environment)
        self._limits = load_settings().findings
        outputs = [*outputs, *filter(None, [options.record])]
        for nth, path in enumerate(outputs):
            check_writable(path)
            if path.resolve() in map(Path.resolve, outputs[:nth]):
                raise InputError(f"{path} is named for two outputs. Give each its own file.")
        if options.record and _holds_something_else(options.record):
            raise InputError(f"{options.record} is not a recording, and --record would destroy it. Name another file.")
        self.task = None if options.alone else task_of(self._variables)
        self.meeting = Meeting(self.task, outputs[0].parent if outputs else Path()) if self.task else None
        # False for a task that could not reach the others, and must not write over their results.
        self.speaks_for_all = True
        self._kept: Path | None = None
        self._opener = open_memory if options.stacks else None

    def run(self, command: Sequence[str], *, pass_signals: bool) -> int:
        """The command's exit status, negative for a signal."""
        if not command:
            raise InputError("no command was given. Write: fallow watch -- COMMAND")
        self._file = self._open()
        sampling = self._file, self._options.sampler, self.task, self._opener
        try:
            self._outcome = record_command(command, self._environment, *sampling, pass_signals=pass_signals)
        except FallowError:
            self._file.close()
            raise
        return self._outcome.status

    def attach(self, target: Target, seconds: float | None) -> None:
        self._file = self._open()
        self._outcome = record_process(target, self._file, self._options.sampler, self._opener, seconds)

    @contextmanager
    def of_this_process(self) -> Iterator[Sidecar]:
        self._file = self._open()
        with attempting("start the recorder"):
            sidecar = Sidecar(self._file, stacks=self._options.stacks)
        try:
            yield sidecar
        finally:
            self._outcome = sidecar.stop()

    def summarise(self) -> "Watched | None":
        """The summary, or None for a task that ends before others of its step."""
        with self._file:
            notices = self._notices(self._outcome)
            if self.meeting:
                try:
                    parts = self.meeting.leave(self._file)
                except OSError as error:
                    self.speaks_for_all = False
                    text = f"Cannot write to {self.meeting.folder} ({error.strerror}), so each task speaks for itself."
                    notices.append(Notice("warning", text))
                else:
                    return self._summarise_all(parts, notices) if parts else None
            if not os.fstat(self._file.fileno()).st_size:
                raise FallowError(f"there is no summary: {self._outcome.problem or 'nothing was recorded'}.")
            return self._summary(Path(f"/proc/self/fd/{self._file.fileno()}"), notices)

    def _summary(self, path: Path, notices: list[Notice]) -> "Watched":
        kept = [Notice("note", "The earlier recording has a new name.", (str(self._kept),))] if self._kept else []
        return _summary(path, "the recording", self._limits, notices + kept)

    def _open(self) -> IO[bytes]:
        record = self._options.record
        if record and not self.task:
            with attempting(f"write {record}"):
                self._keep_earlier()
                return open(record, "w+b", buffering=0, opener=privately)
        try:
            return tempfile.TemporaryFile(buffering=0)
        except OSError:
            return os.fdopen(file_in_memory("fallow-recording"), "w+b", buffering=0)

    def _keep_earlier(self) -> None:
        """Renames an existing recording, because a requeued job runs the same command line again."""
        if (record := self._options.record) and record.is_file() and record.stat().st_size:
            self._kept = keep_aside(record)

    def _summarise_all(self, parts: list[Path], notices: list[Notice]) -> "Watched":
        assert self.meeting
        whole = self._options.record or self.meeting.folder / "all.fallow"
        self._keep_earlier()
        with replacing(whole) as stream:
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, stream)
        watched = self._summary(whole, notices)
        self.meeting.clear()
        return watched

    def _notices(self, outcome: Outcome) -> list[Notice]:
        notices = [Notice("warning", f"The command ran to its end, but {outcome.problem}.")] if outcome.problem else []
        probes = self._options.sampler.probes
        if probes.pause_dcgm and "dcgm" in outcome.declined:
            notices.append(Notice("warning", f"DCGM was not paused. {outcome.declined['dcgm']}"))
        if probes.probe and probes.probe in outcome.declined:
            notices.append(
                Notice("warning", f"The probe {probes.probe} is not in use. {outcome.declined[probes.probe]}")
            )
        nodes = self._variables.get("SLURM_JOB_NUM_NODES", "1")
        if nodes != "1" and not self.task and not self._options.alone:
            text = f"The job has {nodes} nodes, but only this one was sampled. Write: srun fallow watch -- COMMAND"
            notices.append(Notice("warning", text))
        return notices


def watch_command(command: Sequence[str], *, record: Path | str | None = None, stacks: bool = True) -> "Watched":
    """Run a command on this process's streams, sample it, and summarise it. Signals are left to the caller."""
    if isinstance(command, str):
        raise InputError('the command is a list of words, such as ["python", "train.py"].')
    watch = Watch(WatchOptions(Path(record) if record else None, alone=True, stacks=stacks), os.environb)
    watch.run([os.fspath(word) for word in command], pass_signals=False)
    watched = watch.summarise()
    assert watched
    return watched


def watch_process(
    pid: int, *, seconds: float | None = None, record: Path | str | None = None, stacks: bool = True
) -> "Watched":
    """Sample a running process and its descendants until it ends, `seconds` have passed, or Ctrl-C."""
    watch = Watch(WatchOptions(Path(record) if record else None, alone=True, stacks=stacks), os.environb)
    watch.attach(Target(pid), seconds)
    watched = watch.summarise()
    assert watched
    return watched


def follow_recording(path: Path | str) -> Iterator["Watched"]:
    """Summaries of a recording that is still being written, every few seconds. The last is of the whole."""
    while _is_just_opened(Path(path)):
        time.sleep(_FOLLOW_EVERY_S)
    while True:
        began = time.monotonic()
        watched = summarise_recording(path)
        # Until the command starts, the recorder is still looking for GPUs.
        if watched.command or not watched.is_running:
            yield watched
        if not watched.is_running:
            return
        # A long recording takes a while to read, and its job may need the CPU.
        time.sleep(max(_FOLLOW_EVERY_S, 10 * (time.monotonic() - began)))


def summarise_recording(path: Path | str) -> "Watched":
    """The summary of a file from `watch_command` or `fallow watch --record`."""
    return _summary(Path(path), str(path), load_settings().findings, [])


def _is_just_opened(path: Path) -> bool:
    from fallow.formats.samples.takes import GROWING_S

    with attempting(f"read {path}"):
        return path.is_file() and not (stat := path.stat()).st_size and abs(time.time() - stat.st_mtime) < GROWING_S


def _holds_something_else(path: Path) -> bool:
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            head = file.read(4096)
    except OSError:
        return False
    return bool(head) and not is_recording(head)


def _summary(path: Path, name: str, limits: Thresholds, notices: Sequence[Notice]) -> "Watched":
    from fallow.analysis.job.watched import summarise_takes
    from fallow.formats.samples.takes import read_takes
    from fallow.formats.text.files import read_raw

    if not is_recording(data := read_raw(path)):
        raise InputError(f"{name} is not a recording of `fallow watch --record`.")
    watched = summarise_takes(read_takes(data, name), limits)
    return replace(watched, notices=(*notices, *watched.notices))
