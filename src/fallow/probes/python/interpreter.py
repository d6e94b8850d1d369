"""Another process's Python threads and their stacks, read from its memory while it runs on."""

import os
import struct
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from operator import itemgetter

from fallow.probes.python import layouts
from fallow.probes.python.line_tables import line_at
from fallow.probes.python.runtime import Runtime

# A function, its file, and the line that it has reached.
Frame = tuple[str, str, int]
# What a read raises if the process has changed or ended under it.
TORN = (OSError, struct.error, OverflowError, ValueError)
_MOST_FRAMES, _MOST_THREADS, _LONGEST_TEXT, _LONGEST_TABLE, _MOST_CODES = 200, 256, 500, 1 << 18, 2000
# Other code can come to lie at an address, so what lies there is checked again after this long.
_TRUSTED_S = 2
# The C library keeps a thread's kernel id somewhere in this part of what `pthread_t` points to.
_PTHREAD_FROM, _PTHREAD_WORDS = 32, struct.Struct("200i")
_WORD = struct.Struct("Q")
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


class UnknownPython(Exception):
    """A release or a build whose memory Fallow cannot read."""


class _Fields:
    """Reads some fields of a C struct with one system call. Each is an offset with a `struct` letter."""

    def __init__(self, *fields: tuple[int, str]) -> None:
        form, ordered = "=", sorted(fields)
        for offset, letter in ordered:
            form += f"{offset - struct.calcsize(form)}x{letter}"
        self._struct, self._as_given = struct.Struct(form), itemgetter(*map(ordered.index, fields))

    def read(self, memory: int, address: int) -> tuple[int, ...]:
        found: tuple[int, ...] = self._as_given(self._struct.unpack(os.pread(memory, self._struct.size, address)))
        return found


@dataclass
class _Code:
    fields: tuple[int, ...]
    function: str
    file: str
    lines: bytes
    checked: float
    frames: dict[int, Frame] = field(default_factory=dict)


class Interpreter:
    """`memory` is the process's open /proc/PID/mem. Every method may raise one of TORN."""

    def __init__(self, memory: int, runtime: Runtime) -> None:
        self._memory, self._runtime, self._minor = memory, runtime, runtime.minor or 0
        if not (at := layouts.LAYOUTS.get(self._minor)):
            raise UnknownPython
        if self._minor >= 13:
            places = (layouts.IS_FREE_THREADED, layouts.INTERPRETERS_AT, layouts.THREADS_AT)
            is_free_threaded, interpreters, threads = (self._word(runtime.address + place) for place in places)
            if is_free_threaded:
                raise UnknownPython
            at = replace(at, interpreters=interpreters, threads=threads)
        self._at = at
        self._thread = _Fields((layouts.THREAD_NEXT, "Q"), (layouts.THREAD_INTERPRETER, "Q"), (at.pthread, "Q"))
        # Without an owner, the low byte of the count of references is read in its place, and ignored.
        instruction = at.instruction, "Q" if at.bytecode else "i"
        self._frame = _Fields((at.caller, "Q"), (at.code, "Q"), instruction, (at.owner or 0, "B"))
        pointers = ((offset, "Q") for offset in (layouts.TYPE, at.name, at.file, at.lines))
        self._code = _Fields(*pointers, (at.flags, "i"), (at.first_line, "i"))
        self._codes: dict[int, _Code] = {}

    def threads(self, ids: Collection[int]) -> dict[int, int]:
        """The state of each thread that runs Python, by its id among `ids`, as the process itself numbers them."""
        interpreter = self._word(self._runtime.address + self._at.interpreters)
        state, found = self._word(interpreter + self._at.threads), dict[int, int]()
        for _ in range(_MOST_THREADS):
            if not state:
                break
            following, owner, pthread = self._thread.read(self._memory, state)
            if owner != interpreter:
                raise ValueError("not a thread of this interpreter")
            # A thread that has not started yet has no `pthread_t`, or its parent's. The parent comes later, and wins.
            if pthread:
                words = _PTHREAD_WORDS.unpack(os.pread(self._memory, _PTHREAD_WORDS.size, pthread + _PTHREAD_FROM))
                found[next(filter(ids.__contains__, words), 0)] = state
            state = following
        found.pop(0, None)
        return found

    def stack(self, state: int) -> list[Frame]:
        """A thread's frames, innermost first."""
        at, now, frames = self._at, time.monotonic(), list[Frame]()
        frame, code = self._word(state + at.frame), None
        if at.frame_in_cframe is not None:
            frame = self._word(frame + at.frame_in_cframe)
        for _ in range(_MOST_FRAMES):
            if not frame:
                break
            frame, address, instruction, owner = self._frame.read(self._memory, frame)
            if at.owner and owner >= layouts.INTERNAL_OWNER:
                continue
            # From 3.14, the low bits of this pointer are tags.
            code = self._codes.get(address := address & ~3)
            if not code or now > code.checked + _TRUSTED_S:
                code = self._checked(address, code, now)
            frames.append(code.frames.get(instruction) or self._placed(code, address, instruction))
        if code and not frame and code.fields[-2] & layouts.RESUMABLE:
            raise ValueError("the generator has yielded since, and has let go of its caller")
        return frames

    def _checked(self, address: int, code: _Code | None, now: float) -> _Code:
        kind, name, file, lines, *_ = fields = self._code.read(self._memory, address)
        if kind != self._runtime.code_type:
            raise ValueError("not code")
        if not code or code.fields != fields:
            if len(self._codes) >= _MOST_CODES:
                self._codes.clear()
            size = min(self._word(lines + layouts.SIZE), _LONGEST_TABLE)
            table = os.pread(self._memory, size, lines + layouts.BYTES_DATA)
            function = self._text(name).rpartition("<locals>.")[2]
            code = self._codes[address] = _Code(fields, function, self._text(file), table, now)
        code.checked = now
        return code

    def _placed(self, code: _Code, address: int, instruction: int) -> Frame:
        if self._at.bytecode:
            offset = instruction - address - self._at.bytecode
            # A frame that has not begun points just before its code.
            if not -2 <= offset < 1 << 24:
                raise ValueError("not in this code")
        else:
            offset = instruction * (2 if self._minor == 10 else 1)
        line = line_at(code.lines, self._minor, code.fields[-1], offset)
        code.frames[instruction] = frame = code.function, code.file, line
        return frame

    def _text(self, address: int) -> str:
        state = self._word(address + layouts.TEXT_STATE)
        width, is_compact, is_ascii = state >> 2 & 7, state >> 5 & 1, state >> 6 & 1
        if not is_compact or width not in _ENCODINGS:
            return "?"
        size = width * min(self._word(address + layouts.SIZE), _LONGEST_TEXT)
        data = os.pread(self._memory, size, address + (self._at.ascii_data if is_ascii else self._at.wide_data))
        return data.decode(_ENCODINGS[width], "replace")

    def _word(self, address: int) -> int:
        word: int = _WORD.unpack(os.pread(self._memory, 8, address))[0]
        return word
