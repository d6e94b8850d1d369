"""Checksummed frames around records, so that a cut or damaged file loses only the records that were hit."""

import struct
import zlib
from mmap import mmap
from typing import Any, Generic, TypeVar

import msgspec

MAGIC, GZIP = b"\xfaFLW", b"\x1f\x8b"
_HEAD = struct.Struct("<4sII")
_LONGEST = 1 << 22
_encode = msgspec.msgpack.Encoder().encode
T = TypeVar("T")


def is_recording(data: bytes | mmap) -> bool:
    """Whether `data` starts like a file of frames, gzipped or not."""
    try:
        head = zlib.decompressobj(31).decompress(data[:4096], len(MAGIC)) if data[:2] == GZIP else data[: len(MAGIC)]
    except zlib.error:
        return False
    return head == MAGIC


def framed(record: msgspec.Struct) -> bytes:
    payload = _encode(record)
    return _HEAD.pack(MAGIC, len(payload), zlib.crc32(payload)) + payload


class Unframer(Generic[T]):
    """Decodes frames from a stream. Counts skipped `damaged_bytes`, and `unknown` frames that are not of `kind`."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._rest = b""
        self.damaged_bytes = 0
        self.unknown = 0

    def feed(self, data: bytes, *, last: bool = False) -> list[T]:
        """Returns the records that are now complete. A last frame cut short by a kill is not counted as damage."""
        data, at = self._rest + data, 0
        records: list[T] = []
        while len(data) - at >= _HEAD.size:
            magic, length, checksum = _HEAD.unpack_from(data, at)
            end = at + _HEAD.size + length
            plausible = magic == MAGIC and 0 < length <= _LONGEST
            if plausible and end > len(data) and not (last and data.find(MAGIC, at + 1) >= 0):
                break
            if plausible and zlib.crc32(payload := data[at + _HEAD.size : end]) == checksum:
                try:
                    records.append(self._decode(payload))
                except msgspec.DecodeError:
                    self.unknown += 1
            else:
                end = found if (found := data.find(MAGIC, at + 1)) >= 0 else len(data) - len(MAGIC) + 1
                self.damaged_bytes += end - at
            at = end
        self._rest = data[at:]
        return records
