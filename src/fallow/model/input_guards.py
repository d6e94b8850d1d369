"""Limits on input, far above real use, so that a wrong file is refused before it fills the memory."""

import tomllib
from mmap import mmap
from typing import Any, TypeVar

import msgspec

MOST_LINE_MIB = 16
MOST_NESTING = 64
# Data may unpack to this many times its size, or to FREE_MIB, but never past MOST_UNPACKED_GIB.
MOST_RATIO, FREE_MIB, MOST_UNPACKED_GIB = 500, 256, 32
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
T = TypeVar("T")


class Versioned(msgspec.Struct):
    """The field that every JSON file of Fallow's has. It is read first, because it says how to read the rest."""

    format_version: int


def check_unpacked(size: int, packed: int) -> None:
    """Raises OverflowError if `packed` bytes would unpack to a `size` beyond the limits."""
    if size > MOST_UNPACKED_GIB << 30:
        raise OverflowError(f"it unpacks to over {MOST_UNPACKED_GIB} GiB. Split it, and import the parts")
    if size > max(FREE_MIB << 20, MOST_RATIO * packed):
        raise OverflowError(
            f"it unpacks to over {MOST_RATIO} times its size. If it is a real log, give it as plain text"
        )


def overlong_line(data: bytes | mmap) -> int | None:
    """The number of the first line longer than MOST_LINE_MIB, or None."""
    at, longest = 0, MOST_LINE_MIB << 20
    while at + longest < len(data):
        if (end := data.rfind(b"\n", at, at + longest + 1)) < 0:
            return 1 + sum(data[start : min(at, start + longest)].count(b"\n") for start in range(0, at, longest))
        at = end + 1
    return None


def check_nesting(data: bytes) -> None:
    """Raises msgspec.DecodeError if the JSON nests deeper than MOST_NESTING."""
    if data.count(b"[") + data.count(b"{") <= MOST_NESTING:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(bytes.maketrans(b"{}", b"[]"), _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    # Each round takes away the innermost level.
    for _ in range(MOST_NESTING):
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or brackets.count(b"[") > MOST_NESTING:
        raise msgspec.DecodeError(f"it nests more than {MOST_NESTING} levels deep")


def decode_json(data: bytes | str, kind: type[T]) -> T:
    check_nesting(data.encode() if isinstance(data, str) else data)
    return msgspec.json.decode(data, type=kind)


def decode_toml(text: str) -> dict[str, Any]:
    """Raises ValueError if the TOML is invalid or nests too deeply."""
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise ValueError("it nests too deeply") from error
