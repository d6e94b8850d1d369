"""From an offset in bytecode to a line, in CPython's three encodings.

A table that is read from a running process may be garbage, so it is never handed to this interpreter's own decoder.
"""

import struct

_NO_LINE = -128


def line_at(table: bytes, minor: int, first_line: int, offset: int) -> int:
    """The line of the instruction that begins `offset` bytes into the code."""
    if minor >= 11:
        return _in_locations(table, first_line, offset)
    line, end = first_line, 0
    for length, step in struct.iter_unpack("Bb", table):
        end += length
        # Before 3.10, an entry's step applies after its bytes.
        if minor < 10 and end > offset:
            break
        line += step if minor < 10 or step != _NO_LINE else 0
        if end > offset:
            break
    return line


def _in_locations(table: bytes, line: int, offset: int) -> int:
    """Only an entry's first byte has its top bit set. That byte holds the entry's form, and its length in words."""
    end = 0
    for at, byte in enumerate(table):
        if byte & 128:
            form = byte >> 3 & 15
            line += _signed_number(table, at + 1) if form in (13, 14) else form - 10 if form in (11, 12) else 0
            end += 2 * ((byte & 7) + 1)
            if end > offset:
                break
    return line


def _signed_number(table: bytes, at: int) -> int:
    value = 0
    for nth, byte in enumerate(table[at : at + 5]):
        value |= (byte & 63) << 6 * nth
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
