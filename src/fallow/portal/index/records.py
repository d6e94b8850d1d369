"""Reading whole rows of the job table back from the index."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from fallow.model.jobs.table import ACCOUNTED_USE, conform

ROW_GROUP = 8192
# The job table replaces some of Slurm's figures with those from samples. The index keeps Slurm's under this prefix.
RECORDED = "recorded "


@dataclass(frozen=True)
class Rows:
    """Some rows of the index, in order. Each piece is a part's file with its rows there, or the rows themselves."""

    pieces: Sequence[tuple[Path, pl.Series] | pl.DataFrame]
    order: pl.Series

    def table(self) -> pl.DataFrame:
        """As `fallow jobs` gives them."""
        return self._read().drop(pl.selectors.starts_with(RECORDED))

    def records(self) -> pl.DataFrame:
        """As the store has them."""
        return conform(self._read().with_columns(pl.col(RECORDED + name).alias(name) for name in ACCOUNTED_USE))

    def _read(self) -> pl.DataFrame:
        frames = (piece if isinstance(piece, pl.DataFrame) else _rows_of(*piece) for piece in self.pieces)
        return pl.concat(frames, how="diagonal_relaxed")[self.order]


def _rows_of(path: Path, rows: pl.Series) -> pl.DataFrame:
    """`rows` ascend."""
    first: int = rows[0]
    return pl.scan_parquet(path, glob=False).slice(first, rows[-1] - first + 1).collect()[rows - first]
