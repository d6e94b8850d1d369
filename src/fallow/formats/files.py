"""From a path to its content: decompressed, as UTF-8, with Unix line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import os
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import zstandard

from fallow.model.errors import InputError

# A large file is mapped, not copied. `content[:]` gives bytes either way.
Content = bytes | mmap.mmap
STANDARD_INPUT = "-"
_MAPPED_FROM_BYTES = 1 << 24
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ\x00": lzma.decompress,
    b"\x28\xb5\x2f\xfd": lambda data: _unzstd(data),
}
DAMAGE = (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, zstandard.ZstdError, zipfile.BadZipFile)


def read_raw(path: Path | str) -> Content:
    try:
        return sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else _mapped(Path(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def decompressed(data: Content, path: Path | str) -> Content:
    for magic, decompress in _DECOMPRESSORS.items():
        if data[: len(magic)] == magic:
            try:
                return decompress(data[:])
            except DAMAGE as error:
                raise InputError(f"{path}: the compressed data is damaged or cut short ({error}).") from error
    return data


def as_utf8(data: Content) -> Content:
    """Bytes that are not UTF-8 are left for `decode`, because fixed-width output is aligned in bytes."""
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        data = data[:].decode("utf-16", errors="replace").encode()
    if data[:3] == codecs.BOM_UTF8:
        data = data[3:]
    if data.find(b"\r") >= 0:
        data = data[:].replace(b"\r\n" if data.find(b"\n") >= 0 else b"\r", b"\n")
    return data


def decode(data: bytes) -> str:
    """Slurm stores names as bytes. One that is not UTF-8 is shown as `\\xe9`, so that nothing is lost."""
    return data.decode("utf-8", errors="backslashreplace")


def read_text(path: Path | str) -> str:
    return decode(as_utf8(decompressed(read_raw(path), path))[:])


def _mapped(path: Path) -> Content:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < _MAPPED_FROM_BYTES:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _unzstd(data: bytes) -> bytes:
    out = io.BytesIO()
    while data:
        frame = zstandard.ZstdDecompressor().decompressobj()
        out.write(frame.decompress(data))
        if not frame.eof:
            raise EOFError("it ends in the middle of a frame")
        data = frame.unused_data
    return out.getvalue()
