"""Where each release of CPython keeps what a stack needs, as byte offsets on 64-bit Linux."""

from dataclasses import dataclass, replace

# The same in all releases.
TYPE, THREAD_NEXT, THREAD_INTERPRETER, TEXT_STATE, SIZE, BYTES_DATA = 8, 8, 16, 32, 16, 32
# From 3.13, the runtime begins with a table of its own offsets. These are places in that table.
IS_FREE_THREADED, INTERPRETERS_AT, THREADS_AT = 16, 40, 72
# A frame with this owner or a higher one is the interpreter's own, and runs no code.
INTERNAL_OWNER = 3
# The flags of generators' and coroutines' code.
RESUMABLE = 0x20 | 0x80 | 0x200


@dataclass(frozen=True)
class Layout:
    """The comments give CPython's names. None means that the release has no such field."""

    interpreters: int  # _PyRuntimeState.interpreters.head
    threads: int  # PyInterpreterState.threads.head
    pthread: int  # PyThreadState.thread_id
    frame: int  # PyThreadState.frame, cframe or current_frame
    frame_in_cframe: int | None  # _PyCFrame.current_frame
    caller: int  # f_back or previous
    code: int  # f_code or f_executable
    instruction: int  # f_lasti, prev_instr or instr_ptr
    owner: int | None
    name: int  # co_name or co_qualname
    file: int  # co_filename
    flags: int  # co_flags
    first_line: int  # co_firstlineno
    lines: int  # co_lnotab or co_linetable
    bytecode: int | None  # co_code_adaptive
    ascii_data: int  # sizeof(PyASCIIObject)
    wide_data: int  # sizeof(PyCompactUnicodeObject)


_3_8 = Layout(32, 8, 176, 24, None, 24, 32, 104, None, 112, 104, 36, 40, 120, None, 48, 72)
_3_11 = Layout(40, 16, 152, 56, 8, 48, 32, 56, 69, 128, 112, 48, 72, 136, 184, 48, 72)
_3_12 = Layout(40, 72, 136, 56, 0, 8, 0, 56, 70, 128, 112, 48, 68, 136, 192, 40, 56)
_3_13 = replace(_3_12, pthread=152, frame=72, frame_in_cframe=None, bytecode=200)
_3_14 = replace(_3_13, owner=74, bytecode=208)
# By the minor version.
LAYOUTS = {
    8: _3_8,
    9: _3_8,
    10: replace(_3_8, instruction=96),
    11: _3_11,
    12: _3_12,
    13: _3_13,
    14: _3_14,
    15: replace(_3_14, pthread=176),
}
