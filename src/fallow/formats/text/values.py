"""Columns of text to numbers. Common spellings convert in bulk; the rest, once for each distinct value."""

import math
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.model.notices import MAX_EXAMPLES
from fallow.model.units import DAY, HOUR, MINUTE, parse_duration, parse_mib
from fallow.slurm.tres import parse_count

UNKNOWN = frozenset(
    "|-|?|na|n/a|#n/a|nan|nat|null|(null)|\\n|none|none assigned|unknown|invalid|unlimited|infinite|inf|"
    "partition_limit|partition+".split("|")
)
# No real count, size or number of seconds reaches this, and sums of such values stay far inside 64 bits.
LARGEST = 2**31
_Parse = Callable[[str], int | None]


class Cells:
    """A table of text, with a column for each field and row numbers in `line`. Tracks the unreadable cells."""

    def __init__(self, table: pl.DataFrame, rejected_rows: RejectedRows) -> None:
        self.table = table
        self.rejected_rows = rejected_rows
        self._faults: list[pl.DataFrame] = []

    def __contains__(self, name: str) -> bool:
        return name in self.table.columns

    def nothing(self, dtype: pl.DataType) -> pl.Series:
        return pl.repeat(None, self.table.height, dtype=dtype, eager=True)

    def text(self, name: str) -> pl.Series:
        return self.table[name] if name in self else self.nothing(pl.String())

    def fault(self, rows: pl.Series, name: str, problem: str) -> None:
        """Mark rows for rejection, quoting the field's value. A null in `rows` marks nothing."""
        if rows.any():
            reason = pl.format("{} '{}' {}", pl.lit(name), pl.col("value").fill_null("").str.head(40), pl.lit(problem))
            marked = pl.DataFrame({"line": self.table["line"], "value": self.text(name)}).filter(rows)
            self._faults.append(marked.select("line", reason=reason))

    def without_faults(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Returns `frame` without the rows marked by `fault`, and records them as rejected."""
        if not self._faults:
            return frame
        faults = pl.concat(self._faults).group_by("line").min().sort("line")
        self.rejected_rows.reject(faults.head(MAX_EXAMPLES).iter_rows(), faults.height)
        return frame.filter(~self.table["line"].is_in(faults["line"].implode()))

    def convert(
        self, name: str, parse: Callable[[str], Any], dtype: pl.DataType, what: str, bulk: pl.Series | None = None
    ) -> pl.Series:
        """`parse` applied to each value that `bulk` has not converted. A ValueError from it marks the row."""
        if name not in self:
            return self.nothing(dtype)
        text = self.table[name]
        if bulk is not None:
            if bulk.null_count() == text.null_count():
                return bulk
            text = text.zip_with(bulk.is_null(), self.nothing(pl.String()))
        distinct = text.unique().drop_nulls()
        parsed, failed = [], []
        for value in distinct.to_list():
            try:
                parsed.append(None if value.strip().lower() in UNKNOWN else parse(value.strip()))
            except (ValueError, OverflowError):
                parsed.append(None)
                failed.append(value)
        if failed:
            self.fault(text.is_in(failed), name, f"is not {what}")
        result = pl.Series(parsed, dtype=dtype).gather(text.cast(pl.Enum(distinct)).to_physical())
        return result if bulk is None else bulk.fill_null(result)

    def counts(self, name: str) -> pl.Series:
        return self._numbers(name, 1, _count, "a whole number", LARGEST)

    def counts_where_readable(self, name: str) -> pl.Series:
        """Parses counts that no result depends on: an unreadable value becomes null, and its row is kept."""
        text = self.text(name)
        numbers = text.cast(pl.Int64, strict=False)
        if numbers.count() == text.count():
            return numbers
        return text.str.replace_all(r"[\s,]|\.0$", "").cast(pl.Int64, strict=False)

    def mebibytes(self, name: str, scale: int = 1) -> pl.Series:
        return self._numbers(name, scale, _scaled(scale, parse_mib), "a size", LARGEST * 1024)

    def seconds(self, name: str, scale: int = 1) -> pl.Series:
        """A bare number counts units of `scale` seconds. Anything else is a duration."""
        return self._numbers(name, scale, _scaled(scale, parse_duration), "a duration", LARGEST, has_clocks=True)

    def _numbers(
        self, name: str, scale: int, parse: _Parse, what: str, largest: int, *, has_clocks: bool = False
    ) -> pl.Series:
        if name not in self:
            return self.nothing(pl.Int64())
        text = self.table[name]
        whole = text.cast(pl.UInt32, strict=False).cast(pl.Int64)
        bulk = whole * scale
        has_others = bulk.null_count() > text.null_count()
        if has_clocks and has_others and text.sample(min(500, len(text)), seed=0).n_unique() > 50:
            bulk = bulk.fill_null(_clock_seconds(text))
        if bulk.null_count() > text.null_count() and not (whole >= 1000).any():
            self._refuse_grouping_points(name, text.filter(bulk.is_null()))
        numbers = self.convert(name, lambda value: _bounded(parse(value)), pl.Int64(), what, bulk)
        too_large = (numbers >= largest).fill_null(False)
        # Slurm's "not set" and "infinite" are the two largest 32-bit values.
        self.fault(too_large & ~whole.is_in([2**32 - 2, 2**32 - 1]).fill_null(False), name, "is too large")
        return numbers.set(too_large, None) if too_large.any() else numbers

    def _refuse_grouping_points(self, name: str, text: pl.Series) -> None:
        pointed = text.filter(text.str.contains(r"^\s*[0-9.]*\.[0-9]+\s*$"))
        if len(pointed) and pointed.str.contains(r"^\s*[1-9][0-9]{0,2}(\.[0-9]{3})+\s*$").all():
            line = self.table.filter(pl.col(name) == pointed[0])["line"][0]
            problem = f"in {name} {pointed[0]!r}, the point may mark decimals or thousands."
            raise self.rejected_rows.error(f"{problem} Save the file without thousands separators.", line)


def parse_number(text: str) -> float | None:
    """Parses `1234`, `1,234.0`, `1 234` or `12,5`. None for -1, which logs write for unknown."""
    text = re.sub(r"(?<=\d)[\s'](?=\d{3}\b)", "", text)
    if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"\d{1,3}(\.\d{3})+,\d+", text):
        text = text.replace(".", "")
    number = float(text.replace(",", "."))
    if number == -1:
        return None
    if number < 0 or not math.isfinite(number):
        raise ValueError(text)
    return number


def _count(text: str) -> int | None:
    if text[-1].isalpha():
        return parse_count(text)
    number = parse_number(text)
    if number is not None and not number.is_integer():
        raise ValueError(text)
    return None if number is None else int(number)


def _scaled(scale: int, parse_with_unit: Callable[[str], float]) -> _Parse:
    def parse(text: str) -> int | None:
        try:
            number = parse_number(text)
        except ValueError:
            return round(parse_with_unit(text))
        return None if number is None else round(number * scale)

    return parse


def _bounded(number: int | None) -> int | None:
    return None if number is None else min(number, 2**62)


def _clock_seconds(text: pl.Series) -> pl.Series:
    """Parses sacct's own `[D-][HH:]MM:SS[.mmm]` to seconds, a whole column at once."""
    value = pl.first()
    clock = pl.when(value.str.slice(-4, 1) == ".").then(value.str.head(-4)).otherwise(value)

    def part(digits: pl.Expr) -> pl.Expr:
        return digits.cast(pl.Int64, strict=False).fill_null(0)

    hours = pl.when(clock.str.len_bytes() > 5).then(part(clock.str.slice(-8, 2))).otherwise(0)
    days, minutes, seconds = part(clock.str.head(-9)), part(clock.str.slice(-5, 2)), part(clock.str.tail(2))
    total = days * DAY + hours * HOUR + minutes * MINUTE + seconds
    is_clock = value.str.contains(r"^(([0-9]{1,6}-)?[0-9]{2}:)?[0-9]{2}:[0-9]{2}(\.[0-9]{3})?$")
    return text.to_frame().lazy().select(pl.when(is_clock).then(total)).collect().to_series()
