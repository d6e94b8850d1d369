"""Holding millions of jobs in little memory."""

from collections.abc import Iterator, Sequence

import polars as pl

# Smaller tables are not compacted: it would cost time and save little memory.
MANY_ROWS = 50_000
# Polars keeps text of up to this many bytes in the row itself.
_INLINE_BYTES = 12


def compacted(frame: pl.DataFrame) -> pl.DataFrame:
    """The same table in less memory: constant columns take none, and repeated long strings are stored once."""
    return frame if frame.height < MANY_ROWS else _of_columns(frame.height, frame.iter_columns())


def stacked(frames: list[pl.DataFrame], rows: pl.Series | None = None, *, share_text: bool = True) -> pl.DataFrame:
    """Concatenates the frames, keeping only `rows` if given. May empty `frames`, so no data is held twice."""
    height = sum(frame.height for frame in frames) if rows is None else len(rows)
    if height < MANY_ROWS:
        return pl.concat(frames) if rows is None else pl.concat(frames)[rows]
    columns = (column if rows is None else column.gather(rows) for column in _taken_columns(frames))
    return _of_columns(height, columns, share_text=share_text)


def restacked(frames: list[pl.DataFrame], rows: pl.Series | None = None) -> pl.DataFrame:
    """A faster `stacked` for frames that are already compacted. Strings that rows share stay shared."""
    return stacked(frames, rows, share_text=False)


def _taken_columns(frames: list[pl.DataFrame]) -> Iterator[pl.Series]:
    return (pl.concat([frame.drop_in_place(name) for frame in frames]) for name in frames[0].columns)


def _of_columns(height: int, columns: Iterator[pl.Series], *, share_text: bool = True) -> pl.DataFrame:
    parts: Sequence[pl.Expr | pl.Series] = [_compact(column, share_text) for column in columns]
    return pl.DataFrame(height=height).with_columns(parts)


def _compact(column: pl.Series, share_text: bool) -> pl.Expr | pl.Series:
    first = column.head(1)
    if column.head(100).eq_missing(first).all() and column.eq_missing(first).all():
        return pl.lit(first.item(), column.dtype).alias(column.name)
    if share_text and column.dtype == pl.String and (column.str.len_bytes() > _INLINE_BYTES).any():
        distinct = column.unique().drop_nulls()
        if 4 * len(distinct) < len(column):
            texts = pl.Series(column.name, distinct.to_list(), pl.String)
            return texts.gather(column.cast(pl.Enum(texts)).to_physical())
    return column.rechunk()
