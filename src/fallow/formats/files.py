"""From a path to its content: decompressed, as UTF-8, with Unix line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import zstandard

from fallow.model.errors import InputError

STANDARD_INPUT = "-"
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ\x00": lzma.decompress,
    b"\x28\xb5\x2f\xfd": lambda data: _unzstd(data),
}
DAMAGE = (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, zstandard.ZstdError, zipfile.BadZipFile)


def read_bytes(path: Path | str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    for magic, decompress in _DECOMPRESSORS.items():
        if data.startswith(magic):
            try:
                return decompress(data)
            except DAMAGE as error:
                raise InputError(f"{path}: the compressed data is damaged or cut short ({error}).") from error
    return data


def as_utf8(data: bytes) -> bytes:
    """Bytes that are not UTF-8 are left for `decode`, because fixed-width output is aligned in bytes."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n") if b"\n" in data else data.replace(b"\r", b"\n")
    return data


def decode(data: bytes) -> str:
    """Slurm stores names as bytes. One that is not UTF-8 is shown as `\\xe9`, so that nothing is lost."""
    return data.decode("utf-8", errors="backslashreplace")


def read_text(path: Path | str) -> str:
    return decode(as_utf8(read_bytes(path)))


def _unzstd(data: bytes) -> bytes:
    out = io.BytesIO()
    while data:
        frame = zstandard.ZstdDecompressor().decompressobj()
        out.write(frame.decompress(data))
        if not frame.eof:
            raise EOFError("it ends in the middle of a frame")
        data = frame.unused_data
    return out.getvalue()
