"""The store's Parquet files. Each has a checksum, because a flipped bit would otherwise read as another number."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs.compact import compacted
from fallow.model.jobs.table import shaped
from fallow.store.damage import DamagedError, put_aside, skip

_KEY, _BLANK = "fallow.crc32", b"00000000"
# The key and the start of its value, as the footer spells them.
_ENTRY = b"%c%b\x18%c" % (len(_KEY), _KEY.encode(), len(_BLANK))
_BATCH_BYTES = 1 << 25
UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


def encoded(frame: pl.DataFrame, level: int = 9) -> bytes:
    """The frame as Parquet bytes with a checksum. Files are found by name, so statistics are left out."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, compression_level=level, statistics=False, metadata={_KEY: _BLANK.decode()})
    content = buffer.getvalue()
    at = content.rindex(_ENTRY) + len(_ENTRY)
    return b"".join((content[:at], b"%08x" % zlib.crc32(content), content[at + len(_BLANK) :]))


def checked(path: Path) -> bytes:
    """The whole file, so a concurrent replace is harmless. Raises DamagedError if its checksum, if any, is wrong."""
    with reading():
        content = path.read_bytes()
    if not (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        raise DamagedError
    if (at := content.rfind(_ENTRY)) >= 0:
        at, view = at + len(_ENTRY), memoryview(content)
        checksum = zlib.crc32(view[at + len(_BLANK) :], zlib.crc32(_BLANK, zlib.crc32(view[:at])))
        if b"%08x" % checksum != content[at : at + len(_BLANK)]:
            raise DamagedError
    return content


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise DamagedError from error


@contextmanager
def reading() -> Iterator[None]:
    """Turns a permission error into an InputError. Unreadable files would otherwise look like an empty table."""
    try:
        yield
    except PermissionError as error:
        advice = "Ask an operator for its group, or for a monitor with --readable-by all."
        raise InputError(f"cannot read {error.filename}: permission denied. {advice}") from error


def scan(files: Sequence[Path] | Sequence[bytes], schema: pl.Schema) -> pl.LazyFrame:
    if not files:
        return pl.LazyFrame(schema=schema)
    return pl.scan_parquet(list(files), schema=schema, glob=False, missing_columns="insert", extra_columns="ignore")  # type: ignore[arg-type]


def read_sound(paths: Iterable[Path], schema: pl.Schema, wanted: pl.Expr | None = None) -> pl.DataFrame:
    """The `wanted` rows of the files that are not damaged."""

    def rows(batch: dict[Path, bytes]) -> pl.DataFrame:
        try:
            return scan(list(batch.values()), schema).filter(True if wanted is None else wanted).collect()
        except UNREADABLE:
            if len(batch) > 1:
                return pl.concat(rows({path: content}) for path, content in batch.items())
            skip(*batch)
            return pl.DataFrame(schema=schema)

    return pl.concat(map(rows, _batches(paths)))


def read_wanted(paths: Iterable[Path], schema: pl.Schema, wanted: pl.Expr) -> dict[Path, pl.DataFrame]:
    """The `wanted` rows of each file whose checksum is right. Raises DamagedError if one cannot be decoded.

    `wanted` sees the files as one table, so it may compare rows of different files. Only the columns that it names are
    decoded from every file. The others are decoded only from files that have a wanted row.
    """
    contents = {path: content for path in paths if (content := sound_content(path))}
    if not contents:
        return {}
    with decoding():
        tables = {path: scan([content], schema) for path, content in contents.items()}
        joined = pl.concat(table.with_columns(file=nth) for nth, table in enumerate(tables.values()))
        # The streaming engine is 50% slower on a condition that compares rows.
        marks = joined.select("file", is_wanted=wanted).collect(engine="in-memory")
        return {
            path: compacted(_marked_rows(table, marks.filter(file=nth)["is_wanted"]))
            for nth, (path, table) in enumerate(tables.items())
        }


def _marked_rows(table: pl.LazyFrame, marks: pl.Series) -> pl.DataFrame:
    rows = marks.arg_true()
    if rows.is_empty():
        return table.clear().collect()
    span = rows[0], rows[-1] - rows[0] + 1
    return table.slice(*span).collect().filter(marks.slice(*span))


def sound_content(path: Path) -> bytes | None:
    """The file's bytes, or None if it is damaged or has just expired."""
    try:
        return checked(path)
    except FileNotFoundError:
        return None
    except (DamagedError, OSError):
        skip(path)
        return None


def is_sound(path: Path) -> bool:
    if not (content := sound_content(path)):
        return False
    try:
        return _ENTRY in content or bool(pl.read_parquet(content).width)
    except UNREADABLE:
        skip(path)
        return False


def _batches(paths: Iterable[Path]) -> Iterator[dict[Path, bytes]]:
    batch, size = dict[Path, bytes](), 0
    for path in paths:
        if size > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        if content := sound_content(path):
            batch[path], size = content, size + len(content)
    yield batch


def read_table(path: Path, schema: pl.Schema, *, to_rewrite: bool = False) -> pl.DataFrame:
    """The file's table, or an empty one if there is no such file. Raises DamagedError."""
    try:
        content = checked(path)
    except FileNotFoundError:
        return pl.DataFrame(schema=schema)
    with decoding():
        found = pl.read_parquet(content)
        # Writing the file again would drop what a newer Fallow added.
        if to_rewrite and (unknown := ", ".join(name for name in found.columns if name not in schema)):
            raise InputError(f"{path} has columns from a newer Fallow ({unknown}). Upgrade Fallow to add to it.")
        return shaped(found, schema)


def read_to_rewrite(path: Path, schema: pl.Schema, if_damaged: Callable[[Path], None] = put_aside) -> pl.DataFrame:
    try:
        return read_table(path, schema, to_rewrite=True)
    except DamagedError:
        if_damaged(path)
        return pl.DataFrame(schema=schema)
