"""When each job ran, for how long and under what limit, from whichever of a table's fields say so."""

import polars as pl

from fallow.formats.jobs.fields import Dialect
from fallow.formats.text.times import read_times
from fallow.formats.text.values import Cells
from fallow.model.jobs.impossible import impossible_times
from fallow.model.jobs.table import LIVE_STATES, TIME
from fallow.model.options import ReadOptions
from fallow.model.units import HOUR, MINUTE

NOT_PLACED = "None assigned"


def with_timing(jobs: pl.DataFrame, cells: Cells, dialect: Dialect, options: ReadOptions) -> pl.DataFrame:
    """Adds times and limits. Any two of start, end and run time give the third, and a wait gives the start."""
    run = cells.seconds("run_s").fill_null(cells.seconds("run_min", MINUTE)).fill_null(cells.seconds("run_h", HOUR))
    suspended = cells.seconds("suspended_s")
    _warn_of_two_part_clocks(cells)
    times = read_times(cells, run + suspended.fill_null(0), options)
    jobs = jobs.with_columns(**times, run_s=run, suspended_s=suspended, wait_s=cells.seconds("wait_s"))
    start, end, run_s, paused = pl.col("start"), pl.col("end"), pl.col("run_s"), pl.col("suspended_s").fill_null(0)
    if not (dialect.from_slurm or dialect.from_fallow) and _contradicts_times(jobs, cells):
        jobs = jobs.with_columns(run_s=pl.lit(None, pl.Int64))
    if "start" not in cells:
        waited = pl.coalesce("eligible", "submit") + pl.col("wait_s")
        jobs = jobs.with_columns(start=pl.coalesce(waited, end - run_s - paused))
    elif "submit" not in cells:
        jobs = jobs.with_columns(submit=start - pl.col("wait_s"))
    # Older versions give a job cancelled in the queue a start equal to its end, and a pending one its forecast.
    never_ran = (pl.col("state") == "PENDING") | ((pl.col("node_list") == NOT_PLACED) & (run_s.fill_null(0) == 0))
    if dialect.from_slurm and "node_list" not in cells:
        never_ran |= (pl.col("state") == "CANCELLED") & (start == end)
    if "start" in cells:
        never_ran |= start.is_null() & (run_s.fill_null(0) == 0)
    ran, live = ~never_ran.fill_null(False), pl.col("state").is_in(LIVE_STATES).fill_null(False)
    # A job that is still running has run at least until the log's last event.
    running = (live | (pl.col("state").is_null() & ("end" in cells))) & end.is_null()
    until = pl.when(running).then(pl.max_horizontal(pl.max("submit", "start", "end"))).otherwise(end)
    jobs = jobs.with_columns(
        start=pl.when(ran).then(start),
        run_s=pl.when(ran).then(pl.coalesce(run_s, (until - start - paused).clip(lower_bound=0))),
        end=pl.when(~live).then(end if "end" in cells else start + run_s + paused),
    )
    cells.fault(jobs["end"] < jobs["start"], "end", "is before the start")
    cells.fault(jobs["start"] < jobs["submit"], "start", "is before the submit time")
    if "submit" in cells:
        undated = pl.all_horizontal(pl.col(name).is_null() for name in times if name in cells)
        cells.fault(jobs.select(undated).to_series(), "submit", "is missing")
    limit = _time_limits(cells, jobs["run_s"])
    jobs = jobs.with_columns((pl.col(list(times)) * 1000).cast(TIME), time_limit_s=limit.set(limit == 0, None))
    for is_impossible, name, problem in impossible_times():
        cells.fault(jobs.select(is_impossible).to_series(), name, problem)
    return jobs


def _contradicts_times(jobs: pl.DataFrame, cells: Cells) -> bool:
    """Whether run times disagree with end minus start, as when the column holds limits or uses another unit."""
    lasted = pl.col("end") - pl.col("start")
    ratio = jobs.select((pl.col("run_s") / lasted).filter(lasted >= MINUTE).median()).item()
    if ratio is None or 0.5 <= ratio <= 1.1:
        return False
    cells.rejected_rows.warn(
        f"The column taken for run times is typically {ratio:.3g} times end minus start, so those are used instead. "
        "If it holds the time limits, give --map time_limit=COLUMN."
    )
    return True


def _warn_of_two_part_clocks(cells: Cells) -> None:
    """Warns of durations such as `1:30`. sacct always prints hours, so they may be a spreadsheet's hours:minutes."""
    for name in ("run_s", "time_limit_s", "time_limit"):
        short = cells.text(name).head(1000)
        short = short.filter(short.str.contains(r"^\s*[0-9]+:[0-9]{2}\s*$"))
        if len(short):
            text = "Durations with one colon were read as minutes:seconds, as in Slurm. If they are hours:minutes"
            cells.rejected_rows.warn(f"{text}, save them with seconds.", f"{name} {short[0]}")


def _time_limits(cells: Cells, run: pl.Series) -> pl.Series:
    limit = cells.seconds("time_limit_s")
    limit = limit.fill_null(cells.seconds("time_limit_min", MINUTE)).fill_null(cells.seconds("time_limit_h", HOUR))
    if "time_limit" not in cells:
        return limit
    seconds = cells.seconds("time_limit")
    bare = cells.text("time_limit").str.contains(r"^\s*[0-9][0-9.,]*\s*$").fill_null(False) & limit.is_null()
    if bare.any():
        # Slurm counts limits in minutes and most exports in seconds. Jobs do not outrun a limit in the right unit.
        outrun = (run > seconds + 5 * MINUTE).filter(bare).fill_null(False)
        in_minutes = outrun.sum() > 0.1 * len(outrun) or (seconds.filter(bare) < MINUTE).sum() > 0.1 * len(outrun)
        unit, other = ("minutes", "time_limit_s") if in_minutes else ("seconds", "time_limit_min")
        cells.rejected_rows.note(
            f"The log's time limits have no unit and were read as {unit}, which suits the run times. "
            f"If that is wrong, give --map {other}=COLUMN."
        )
        seconds = (seconds * MINUTE).zip_with(bare, seconds) if in_minutes else seconds
    return limit.fill_null(seconds)
