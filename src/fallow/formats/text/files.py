"""From a path to its content: decompressed, as UTF-8, with Unix line ends."""

import bz2
import gzip
import io
import lzma
import mmap
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import webencodings
import zstandard

from fallow.model.errors import InputError, attempting
from fallow.model.input_guards import MOST_LINE_MIB, check_unpacked, overlong_line
from fallow.system.text import as_text

# A large file is mapped, not copied. `content[:]` gives bytes either way.
Content = bytes | mmap.mmap
STANDARD_INPUT = "-"
_MAPPED_FROM_BYTES = 1 << 24
_PIECE_BYTES = 1 << 22
# By magic number. Each decompressor yields the content in pieces, so that its size can be checked as it grows.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Iterator[bytes]]] = {
    b"\x1f\x8b": lambda packed: _pieces(gzip.GzipFile(fileobj=packed)),
    b"BZh": lambda packed: _pieces(bz2.BZ2File(packed)),
    b"\xfd7zXZ\x00": lambda packed: _pieces(lzma.LZMAFile(packed)),  # noqa: SIM115
    b"\x28\xb5\x2f\xfd": lambda packed: _unzstd(packed),
}
DAMAGE = (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, zstandard.ZstdError, zipfile.BadZipFile)


@dataclass(frozen=True)
class OnDisk:
    """The first `size` bytes of a file, which are read only as they are needed."""

    path: Path
    size: int

    def __len__(self) -> int:
        return self.size


def can_reread(path: Path | str) -> bool:
    """Whether another process can read `path` again. A descriptor such as /dev/stdin would be another file there."""
    absolute = Path(path).absolute()
    is_descriptor = absolute.parent in (Path("/dev"), Path("/dev/fd")) or absolute.is_relative_to("/proc")
    return str(path) != STANDARD_INPUT and not is_descriptor and absolute.is_file()


def chunks_of(data: Content | OnDisk, start: int, size: int) -> Iterator[bytes]:
    if not isinstance(data, OnDisk):
        yield from (data[at : at + size] for at in range(start, len(data), size))
        return
    with attempting(f"read {data.path}"), data.path.open("rb") as file:
        file.seek(start)
        yield from (file.read(min(size, len(data) - at)) for at in range(start, len(data), size))


def read_raw(path: Path | str) -> Content:
    with attempting(f"read {path}"):
        return sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else _mapped(Path(path))


def decompressed(data: Content, path: Path | str) -> Content:
    for magic, decompress in _DECOMPRESSORS.items():
        if data[: len(magic)] == magic:
            packed, plain = io.BytesIO(data), io.BytesIO()
            try:
                for piece in decompress(packed):
                    plain.write(piece)
                    check_unpacked(plain.tell(), packed.tell())
                return plain.getvalue()
            except OverflowError as error:
                raise InputError(f"{path}: {error}.") from error
            except DAMAGE as error:
                raise InputError(f"{path}: the compressed data is damaged or cut short ({error}).") from error
    return data


def as_utf8(data: Content) -> Content:
    """Converts to UTF-8 bytes, not str: a big log is not copied, and sacct's fixed widths count bytes."""
    start, encoding = webencodings.decode(data[:3], "utf-8")
    if encoding.name != "utf-8":
        data = as_text(data[:], "replace").encode()
    elif not start:
        # The three bytes were only a byte-order mark.
        data = data[3:]
    if data.find(b"\r") >= 0:
        data = data[:].replace(b"\r\n" if data.find(b"\n") >= 0 else b"\r", b"\n")
    return data


def decode(data: bytes) -> str:
    """Decodes UTF-8. Slurm stores names as bytes, so an invalid byte is escaped, as in `\\xe9`, and not lost."""
    return data.decode("utf-8", errors="backslashreplace")


def read_text(path: Path | str) -> str:
    return decode(read_lines(path))


def read_lines(path: Path | str) -> bytes:
    data = as_utf8(decompressed(read_raw(path), path))
    check_lines(data, path)
    return data[:]


def check_lines(data: Content, path: Path | str) -> None:
    if line := overlong_line(data):
        raise InputError(f"{path}, line {line}: it is longer than {MOST_LINE_MIB} MiB. Is this the right file?")


def _mapped(path: Path) -> Content:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < _MAPPED_FROM_BYTES:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _pieces(stream: io.BufferedIOBase) -> Iterator[bytes]:
    while piece := stream.read(_PIECE_BYTES):
        yield piece


def _unzstd(packed: IO[bytes]) -> Iterator[bytes]:
    """Decompresses Zstandard from small pieces of input, since four bytes can expand to 128 KiB."""
    frame = None
    while data := packed.read(1024):
        while data:
            frame = frame if frame and not frame.eof else zstandard.ZstdDecompressor().decompressobj()
            yield frame.decompress(data)
            data = frame.unused_data if frame.eof else b""
    if not (frame and frame.eof):
        raise EOFError("it ends in the middle of a frame")
