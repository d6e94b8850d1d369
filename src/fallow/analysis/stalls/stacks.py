"""What a Python stack says: the place that its owner would look at, and what kind of work goes on there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from fallow.model.samples.records import Frame

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[^/]*/|^<frozen|^<shim")
# What pip writes to start a program that it installed.
_ENTRY_SCRIPT = re.compile(r"/bin/[^/.]+$")
_LOADER = re.compile(r"/torch/utils/data/|/tensorflow/python/data/|/nvidia/dali/")
_QUEUE = re.compile(r"/(queue|multiprocessing/(queues|pool|connection)|concurrent/futures/_base)\.py$")
_COMMUNICATION = re.compile(
    r"/(socket|ssl)\.py$|/(horovod|mpi4py|grpc|zmq)/|/torch/distributed/(distributed_c10d|rpc/|_functional)"
)
_SAVING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)|/safetensors/")
_STARTING = re.compile(r"/multiprocessing/(spawn|forkserver|popen_\w+)\.py$")
_NAMELESS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>", "<lambda>")
_MOST_CALLERS = 4


@dataclass(frozen=True)
class Site:
    """The innermost function of the user's own, or else the innermost of all. `inside` is what it had called."""

    function: str | None = None
    file: str | None = None
    line: int | None = None
    inside: str | None = None
    callers: tuple[str, ...] = ()
    in_loader: bool = False
    at_queue: bool = False
    communicates: bool = False
    saves: bool = False
    at_thread_queue: bool = False
    starts_worker: bool = False


class Sites:
    def __init__(self, frames: Mapping[int, Frame]) -> None:
        self._frames = frames
        self.of = cache(self._of)

    def _of(self, number: int) -> Site:
        stack = self._stack(number)
        if not stack:
            return Site()
        own = [
            frame for frame in stack if not (_LIBRARY.search(frame.file) or _ENTRY_SCRIPT.search(frame.file))
        ] or stack
        line = own[0].line
        while len(own) > 1 and own[0].function in _NAMELESS and own[1].file == own[0].file:
            own = own[1:]
        inner = stack[0]
        return Site(
            function=own[0].function,
            file=own[0].file,
            line=line,
            inside=_described(inner) if inner.file != own[0].file else None,
            callers=tuple(map(_described, own[1 : 1 + _MOST_CALLERS])),
            in_loader=any(_LOADER.search(frame.file) for frame in stack),
            at_queue=any(_QUEUE.search(frame.file) for frame in stack[:4] if _LIBRARY.search(frame.file)),
            at_thread_queue=any(frame.file.endswith("/queue.py") for frame in stack[:3]),
            # A worker that has started is past `_bootstrap`, where its stack is cut.
            starts_worker=any(_STARTING.search(frame.file) for frame in stack),
            # A server's thread waits in `accept` for the whole run.
            communicates=bool(_COMMUNICATION.search(inner.file)) and not inner.function.endswith("accept"),
            saves=any(_SAVING.search(frame.file) and re.search("save|write", frame.function) for frame in stack),
        )

    def _stack(self, number: int) -> list[Frame]:
        """Innermost first. A forked worker still has its parent's frames, outside those of `_bootstrap`."""
        stack = []
        while frame := self._frames.get(number):
            if frame.function.endswith("_bootstrap") and frame.file.endswith("/multiprocessing/process.py"):
                break
            stack.append(frame)
            number = frame.caller if frame.caller < number else 0
        return stack


def short_name(file: str) -> str:
    """A library's file by its path in its package, and any other by its name."""
    libraries = list(_LIBRARY.finditer(file)) if file.startswith("/") else []
    inside = file[libraries[-1].end() :].removeprefix("site-packages/") if libraries else ""
    return inside or PurePosixPath(file).name


def _described(frame: Frame) -> str:
    return f"{frame.function}, {short_name(frame.file)}:{frame.line}"
