"""Columns of text to Unix seconds, in whatever spelling and zone they were saved."""

import itertools
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl
from dateutil.parser import parse

from fallow.formats.jobs.fields import TIME_FIELDS
from fallow.formats.text.values import UNKNOWN, Cells
from fallow.model.options import ReadOptions
from fallow.model.units import DAY, HOUR, counted, time_zone

_SLURM_FORMAT = "%Y-%m-%dT%H:%M:%S"
_NUMERIC_DATE = r"^([0-9]{1,2})[/.-]([0-9]{1,2})[/.-]([0-9]{4}|[0-9]{2})[ T,]"
_CLOCK = r"(?i)[\sT,]([0-9]{1,2}:[0-9:.]+(?:\s*[AP]M)?|[0-9]{6}$)"
_CLOCK_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H%M%S")
_OFFSET = r"(?i)(:[0-9]{2}(?:\.[0-9]+)?(?: [AP]M)?) ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-])([0-9]{2}):?([0-9]{2})?)$"
_DEFAULT_DAYS = datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC)
_YEAR_2106 = 2**32 - 2
_SPREADSHEET_EPOCH_DAYS = 25569


def read_times(cells: Cells, lasted: pl.Series, options: ReadOptions) -> dict[str, pl.Series]:
    """Each time field in Unix seconds. `lasted` (end minus start) settles times that a clock change makes ambiguous."""
    reader = _TimeReader(cells, options, TIME_FIELDS)
    times, later = {}, {}
    for name in TIME_FIELDS:
        times[name], later[name] = reader.read(name)
    if reader.zone:
        reader.note_assumed_zone()
        times = _settle_repeated_hour(times, later, lasted, cells)
    if reader.lacks_seconds:
        text = "The log's times have no seconds, as a spreadsheet saves them, so waits may be off by a minute."
        cells.rejected_rows.warn(text)
    return times


def read_instants(cells: Cells, name: str, options: ReadOptions) -> pl.Series:
    """Reads a time-ordered column as Unix milliseconds. A jump back marks the hour that repeats in autumn."""
    text = cells.text(name)
    fraction = r"(:[0-9]{2}|^[0-9]{10})[.,]([0-9]+)"
    millis = text.str.extract(fraction, 2).str.pad_end(3, "0").str.head(3).cast(pl.Int64).fill_null(0)
    whole = Cells(cells.table.select("line", text.str.replace(fraction, "$1")), cells.rejected_rows)
    reader = _TimeReader(whole, options, (name,))
    earlier, later = reader.read(name)
    if reader.lacks_seconds:
        advice = "Give the log as it was written."
        raise cells.rejected_rows.error(f"its times have no seconds, as a spreadsheet saves them. {advice}")
    reader.note_assumed_zone()
    repeats = (earlier.fill_null(strategy="forward").diff() < -HOUR // 2).fill_null(False) & (earlier != later)
    frame = pl.DataFrame({"earlier": earlier, "later": later, "repeats": repeats.fill_null(False)})
    second_time = pl.col("repeats").cum_max().over(pl.col("earlier") // (7 * DAY))
    return frame.select(pl.when(second_time).then("later").otherwise("earlier")).to_series() * 1000 + millis


class _TimeReader:
    def __init__(self, cells: Cells, options: ReadOptions, names: tuple[str, ...]) -> None:
        self.names = [name for name in names if name in cells]
        self.cells = cells
        self.options = options
        self.zone: ZoneInfo | None = None
        self.lacks_seconds = False
        # Parse sacct's two time formats in all columns at once, so that the cores share the work.
        text = pl.col(self.names)
        absolute = text.cast(pl.UInt32, strict=False).cast(pl.Int64)
        local = text.str.strptime(pl.Datetime("ms"), _SLURM_FORMAT, strict=False, cache=False).dt.epoch("s")
        usual = cells.table.lazy().select(absolute.name.suffix(" absolute"), local.name.suffix(" local"))
        self.usual = usual.collect().rechunk()

    def read(self, name: str) -> tuple[pl.Series, pl.Series]:
        """The column's earlier and later reading, which differ only in the hour that autumn repeats."""
        if name not in self.cells:
            return self.cells.nothing(pl.Int64()), self.cells.nothing(pl.Int64())
        text = self.cells.text(name)
        absolute, local = self.usual[f"{name} absolute"], self.usual[f"{name} local"]
        rest = text.is_not_null() & absolute.is_null() & local.is_null()
        if rest.any():
            other = self._other_spellings(text.filter(rest).unique())
            self.cells.fault(text.is_in(other.filter("unreadable")["text"].implode()), name, "is not a time")
            if not other["unreadable"].all():
                found = text.to_frame("text").join(other, on="text", how="left", maintain_order="left")
                absolute, local = absolute.fill_null(found["absolute"]), local.fill_null(found["local"])
        if local.null_count() == len(local):
            earlier = later = absolute
        else:
            earlier, later = (absolute.fill_null(reading) for reading in self._localised(local, name))
        self.cells.fault((earlier < -DAY) | (earlier > _YEAR_2106 + DAY), name, "is not a time")
        # Slurm writes "never" as 0 or as the largest 32-bit value. In a log of relative times, 0 is a time.
        never = (earlier >= _YEAR_2106 - DAY) | ((earlier <= DAY) & (earlier > 10**8).any())
        return (earlier.set(never, None), later.set(never, None)) if never.any() else (earlier, later)

    def note_assumed_zone(self) -> None:
        if self.zone and self.options.timezone is None:
            advice = "If that is wrong, give --timezone."
            self.cells.rejected_rows.note(f"The log's times carry no zone and were read as {self.zone.key}. {advice}")

    def _other_spellings(self, distinct: pl.Series) -> pl.DataFrame:
        value = pl.col("value")
        frame = distinct.to_frame("text").with_columns(value=pl.col("text").str.strip_chars())
        frame = frame.filter(~value.str.to_lowercase().is_in(UNKNOWN) & ~value.str.contains(r"^-1(\.0*)?$"))
        offset = value.str.extract_groups(_OFFSET).struct
        minutes = offset[2].cast(pl.Int64).fill_null(0) * 60 + offset[3].cast(pl.Int64).fill_null(0)
        frame = frame.with_columns(
            number=value.str.replace_all(r"[ ,]([0-9]{3})", "$1").cast(pl.Float64, strict=False),
            offset_s=pl.when(offset[0].is_not_null()).then(pl.when(offset[1] == "-").then(-60).otherwise(60) * minutes),
            value=value.str.replace(_OFFSET, "$1"),
        )
        frame = frame.with_columns(clock=self._clock_times(frame["value"]))
        number = pl.col("number")
        is_day_number = number.is_between(20_000, 80_000).all() & (number % 1 > 0).any()
        # Unix time in milli-, micro- or nanoseconds is told by its size.
        seconds = number / 1000.0 ** ((number.abs() + 1).log10() - 8).floordiv(3).clip(0, 3)
        frame = frame.with_columns(
            absolute=pl.coalesce(
                pl.when(~is_day_number).then(seconds.floor().cast(pl.Int64, strict=False)),
                pl.col("clock") - pl.col("offset_s"),
            ),
            local=pl.coalesce(
                pl.when(is_day_number).then(((number - _SPREADSHEET_EPOCH_DAYS) * DAY).round().cast(pl.Int64)),
                pl.when(pl.col("offset_s").is_null()).then("clock"),
            ),
        )
        unreadable = pl.col("absolute").is_null() & pl.col("local").is_null()
        return frame.select("text", "absolute", "local", unreadable=unreadable)

    def _clock_times(self, text: pl.Series) -> pl.Series:
        """Parses other date formats. dateutil is slow, so it gets each date once, without the time of day."""
        clocks, dates = text.str.extract(_CLOCK), text.str.replace(_CLOCK, " ")
        day_first = text.str.contains(_NUMERIC_DATE).any() and self._day_comes_first()
        midnights = {date: _midnight(date, day_first) for date in dates.filter(clocks.is_not_null()).unique()}
        time_of_day = pl.coalesce(pl.lit(clocks).str.to_time(spelling, strict=False) for spelling in _CLOCK_FORMATS)
        seconds = pl.select(time_of_day.cast(pl.Int64) // 10**9).to_series()
        times = dates.replace_strict(midnights, default=None, return_dtype=pl.Int64) + seconds
        self.lacks_seconds |= (times.is_not_null() & (clocks.str.count_matches(":") == 1)).any()
        return times

    def _day_comes_first(self) -> bool:
        if self.options.date_order:
            return self.options.date_order == "dmy"
        cells = self.cells
        dates = pl.concat(cells.table.select("line", text=pl.col(n).str.strip_chars()) for n in self.names)
        dates = dates.filter(pl.col("text").str.contains(_NUMERIC_DATE))
        first, second = (dates["text"].str.extract(_NUMERIC_DATE, group).cast(pl.Int64) for group in (1, 2))
        if (first > 12).any() != (second > 12).any():
            return (first > 12).any()
        if (first == second).all() or dates["text"].str.contains(r"^[0-9]+\.").all():
            return True
        line, example = dates.filter(first != second).row(0)
        advice = "Give --date-order dmy or --date-order mdy."
        raise cells.rejected_rows.error(f"in {example!r} the day or the month may come first. {advice}", line)

    def _localised(self, local: pl.Series, name: str) -> tuple[pl.Series, pl.Series]:
        self.zone = self.zone or time_zone(self.options.timezone or self.options.default_zone)
        if self.zone.key in ("UTC", "Etc/UTC"):
            return local, local
        # Zones change on quarter hours, so each quarter is looked up once.
        quarter = local.clip(-DAY, _YEAR_2106) // 900
        lowest, highest = quarter.to_frame().select(low=pl.first().min(), high=pl.first().max()).row(0)
        quarters = pl.int_range(lowest, highest + 1, eager=True) * 900
        index = (quarter - lowest).cast(pl.UInt32)
        earlier, later = (_shifts(quarters, self.zone, side) for side in ("earliest", "latest"))
        if earlier.has_nulls() and (skipped := earlier.is_null().gather(index).fill_null(False)).any():
            self.cells.rejected_rows.warn(
                f"{counted(len(skipped.arg_true()), f'{name} time')} fell in the hour that {self.zone.key} skips in "
                "spring, and moved forward. The log may be in another zone: check --timezone.",
                f"{self.cells.rejected_rows.place} {self.cells.table['line'].filter(skipped)[0]}",
            )
            before = _shifts(quarters - 3 * HOUR, self.zone, "earliest")
            earlier, later = earlier.fill_null(before), later.fill_null(before)
        first = local + earlier.gather(index)
        return first, first if earlier.equals(later) else local + later.gather(index)


def _midnight(date: str, day_first: bool) -> int | None:
    """The start of `date` in seconds since 1970. None where dateutil would have to guess."""
    numeric = re.match(_NUMERIC_DATE, date)
    try:
        # dateutil fills missing parts from the default, so an incomplete date gives two different results.
        one, other = (parse(date, default=day, dayfirst=day_first and bool(numeric)) for day in _DEFAULT_DAYS)
        seconds, is_complete = int(one.timestamp()), one == other
    except (ValueError, ArithmeticError):
        return None
    # dateutil swaps the day and the month if they do not fit the order that it was given.
    is_swapped = numeric and int(numeric[1]) != (one.day if day_first else one.month)
    return seconds if is_complete and not is_swapped else None


def _shifts(local: pl.Series, zone: ZoneInfo, side: str) -> pl.Series:
    clock = (local * 1000).cast(pl.Datetime("ms"))
    return clock.dt.replace_time_zone(zone.key, ambiguous=pl.Series([side]), non_existent="null").dt.epoch("s") - local


def _settle_repeated_hour(
    earlier: dict[str, pl.Series], later: dict[str, pl.Series], lasted: pl.Series, cells: Cells
) -> dict[str, pl.Series]:
    """Resolves autumn's repeated hour: each job's times must be in order, then fit its run time, then wait least."""
    differs = pl.DataFrame({name: earlier[name].ne_missing(later[name]) for name in TIME_FIELDS})
    rows = differs.select(pl.any_horizontal(pl.all())).to_series().arg_true()
    if rows.is_empty():
        return earlier

    def misfit(times: tuple[int | None, ...], expected: int | None) -> tuple[int, int, int]:
        known = [time for time in times if time is not None]
        start, end = times[2:]
        off = 0 if start is None or end is None or expected is None else abs(end - start - expected)
        return sum(a > b for a, b in itertools.pairwise(known)), off // 600, known[-1] - known[0]

    settled = []
    for row in rows:
        readings = itertools.product(*((earlier[name][row], later[name][row]) for name in TIME_FIELDS))
        settled.append(min((misfit(times, lasted[row]), nth, times) for nth, times in enumerate(readings))[2])
    cells.rejected_rows.note(
        f"{counted(len(rows), 'job')} had a time in the hour that clocks repeat in autumn. Each got the reading that "
        "fits its run time; a wait may still be off by an hour. SLURM_TIME_FORMAT=%s avoids this."
    )
    return {
        name: earlier[name].clone().scatter(rows, pl.Series([times[nth] for times in settled], dtype=pl.Int64))
        for nth, name in enumerate(TIME_FIELDS)
    }
