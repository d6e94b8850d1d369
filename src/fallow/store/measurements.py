"""Measurements in a store. Each node has a folder, and each source its own files in it."""

import io
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import polars as pl

from fallow.model import usage
from fallow.model.errors import InputError
from fallow.model.jobs import shaped
from fallow.model.usage import Digest, merged
from fallow.store.folder import write_if_changed

RAW = {"samples": usage.SAMPLES, "host_samples": usage.HOST_SAMPLES}
DAILY = {
    "timeline": usage.USAGE,
    "summaries": usage.USAGE,
    "processes": usage.PROCESSES,
    "gaps": usage.GAPS,
    "periods": usage.PERIODS,
}
_DAY_MS = 86_400_000
_log = logging.getLogger("fallow.store")


def node_folder(store: Path, node: str) -> Path:
    return store / "nodes" / quote(node, safe="").replace(".", "%2E", int(node.startswith(".")))


def add_digest(store: Path, node: str, source: str, part: str, digest: Digest) -> None:
    """Adding the same `part` again replaces it, so that whatever was interrupted can be repeated."""
    folder = node_folder(store, node)
    for name, rows in (("samples", digest.samples), ("host_samples", digest.host_samples)):
        for day, found in _by_day(rows, "time"):
            first, last = found.select(first=pl.min("time"), last=pl.max("time")).row(0)
            path = folder / name / day / f"{first:%H%M%S}-{last:%H%M%S}.{source}.{part}.parquet"
            write_if_changed(path, encoded(rounded(found)))
            for earlier in set(path.parent.glob(f"*.{source}.{part}.parquet")) - {path}:
                earlier.unlink()
    for name, rows in (("processes", digest.processes), ("gaps", digest.gaps), ("timeline", digest.timeline)):
        add_daily(store, node, name, source, part, rows)


def add_daily(store: Path, node: str, name: str, source: str, part: str, rows: pl.DataFrame) -> None:
    folder = node_folder(store, node)
    for day, found in _by_day(rows, "start"):
        path = folder / name / f"{day}.{source}.parquet"
        kept = _read_own(path, DAILY[name]).filter(pl.col("part") != part)
        both = pl.concat([kept, found.with_columns(part=pl.lit(part))])
        both = both.sort("gpu_uuid", "start", "part", maintain_order=True)
        # The summary goes first: a timeline that has a stretch says that all else about it is stored.
        if name == "timeline":
            write_if_changed(folder / "summaries" / path.name, encoded(merged(both, usage.SAME_HOLDING)))
        write_if_changed(path, encoded(both))


def encoded(frame: pl.DataFrame) -> bytes:
    """Files are found by their names, so statistics would only add bytes."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, compression_level=9, statistics=False)
    return buffer.getvalue()


def covered(store: Path, node: str, spans: pl.DataFrame) -> pl.DataFrame:
    """On the days of `spans`, what the node's timeline has of its GPUs, with the part that each row came in."""
    days = {day_of(ms) for _, start, end in spans.iter_rows() for ms in (*range(start, end, _DAY_MS), end)}
    folder = node_folder(store, node) / "timeline"
    rows = _timeline([path for day in sorted(days) for path in folder.glob(f"{day}.*.parquet")])
    return rows.drop_nulls("gpu_uuid").select("gpu_uuid", pl.col("start", "end").dt.epoch("ms"), "part")


def monitored_until(store: Path, node: str) -> int | None:
    """The end of what the node's monitor has delivered, in Unix milliseconds."""
    latest = sorted((node_folder(store, node) / "timeline").glob("*.monitor.parquet"))[-1:]
    end: int | None = _timeline(latest).drop_nulls("gpu_uuid").select(pl.max("end").dt.epoch("ms")).item()
    return end


def _timeline(paths: list[Path]) -> pl.DataFrame:
    try:
        return (
            scan(paths, pl.Schema({**usage.USAGE, "part": pl.String()}))
            .select("gpu_uuid", "start", "end", "part")
            .collect()
        )
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"cannot read the timeline in {paths[0].parent}: {error}") from error


@contextmanager
def reading() -> Iterator[None]:
    """Files that this user may not see would otherwise look like an empty table."""
    try:
        yield
    except PermissionError as error:
        advice = "Ask an operator for its group, or for a monitor with --readable-by all."
        raise InputError(f"cannot read {error.filename}: permission denied. {advice}") from error


def files_of(store: Path, name: str, nodes: Iterable[str] | None = None) -> list[Path]:
    with reading():
        if nodes is None:
            homes = sorted((store / "nodes").iterdir()) if (store / "nodes").exists() else []
        else:
            homes = [node_folder(store, node) for node in sorted(set(nodes))]
        folders = [home / name for home in homes if home.is_dir() and (home / name).exists()]
        folders = [day for folder in folders for day in sorted(folder.iterdir())] if name in RAW else folders
        return [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix == ".parquet"]


def read_daily(
    stores: Iterable[Path],
    name: str,
    span_ms: tuple[int, int] | None = None,
    nodes: Collection[str] | None = None,
    wanted: pl.Expr | None = None,
) -> pl.DataFrame:
    """The `wanted` rows of a table, of the days that a span touches."""
    first, last = map(day_of, span_ms) if span_ms else ("", "~")
    paths = [path for store in stores for path in files_of(store, name, nodes) if first <= path.name[:10] <= last]
    try:
        return scan(paths, DAILY[name]).filter(True if wanted is None else wanted).collect()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"cannot read the {name} in {paths[0].parents[2]}: {error}") from error


def split_summaries(stores: Sequence[Path], summaries: pl.DataFrame, edges_s: Sequence[int]) -> pl.DataFrame:
    """A node's day that has a job across an edge is summed again from its timeline, on each side of every edge."""
    start, end = pl.col("start").dt.epoch("ms"), pl.col("end").dt.epoch("ms")
    crosses = pl.any_horizontal(False, *((start < 1000 * edge) & (end > 1000 * edge) for edge in edges_s))
    summaries = summaries.with_columns(day=start // _DAY_MS)
    days = summaries.filter(crosses, holder="job").select("node", "day").unique()
    side = pl.sum_horizontal(0, *((start >= 1000 * edge).cast(pl.Int32) + (end > 1000 * edge) for edge in edges_s))
    again = [
        merged(read_daily(stores, "timeline", (day * _DAY_MS,) * 2, [node]), [*usage.SAME_HOLDING, side])
        for node, day in days.sort("node", "day").iter_rows()
    ]
    return pl.concat([summaries.join(days, on=["node", "day"], how="anti").drop("day"), *again])


def measured_days(store: Path) -> tuple[str, str] | None:
    """The first and the last."""
    days = sorted(path.name[:10] for path in files_of(store, "summaries"))
    return (days[0], days[-1]) if days else None


def scan(paths: Iterable[Path], schema: pl.Schema) -> pl.LazyFrame:
    if not (paths := list(paths)):
        return pl.LazyFrame(schema=schema)
    return pl.scan_parquet(paths, schema=schema, glob=False, missing_columns="insert", extra_columns="ignore")


def rounded(rows: pl.DataFrame) -> pl.DataFrame:
    """To half a percent: of the scale for percentages, and of the value for rates. Memory and power are whole."""
    rates = pl.selectors.ends_with("_mib_s")
    step = pl.lit(2.0, pl.Float32).pow((rates.clip(lower_bound=1).log(2).floor() - 7).clip(lower_bound=0))
    return rows.with_columns(
        (pl.selectors.ends_with("_pct") * 2).round() / 2,
        (rates / step).round() * step,
        pl.selectors.ends_with("_mib", "_w").round(),
        pl.selectors.ends_with("_cores").round(2),
    ).cast(rows.schema)


def _by_day(rows: pl.DataFrame, column: str) -> list[tuple[str, pl.DataFrame]]:
    days = rows.with_columns(day=pl.col(column).dt.date()).partition_by("day", as_dict=True, include_key=False)
    return [(str(day), found) for (day,), found in days.items()]


def day_of(unix_ms: int) -> str:
    return f"{datetime.fromtimestamp(unix_ms // 1000, UTC):%Y-%m-%d}"


def _read_own(path: Path, schema: pl.Schema) -> pl.DataFrame:
    """A damaged file is put aside, because the rest of the day must still be stored."""
    schema = pl.Schema({**schema, "part": pl.String()})
    try:
        found = pl.read_parquet(path.read_bytes())
    except FileNotFoundError:
        return pl.DataFrame(schema=schema)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        aside = path.rename(path.with_suffix(f".damaged-{time.time_ns()}"))
        _log.warning("%s is damaged (%s). It is now %s, and its rows are missing.", path, error, aside.name)
        return pl.DataFrame(schema=schema)
    if unknown := [name for name in found.columns if name not in schema]:
        raise InputError(f"{path} has columns from a newer Fallow ({', '.join(unknown)}). Upgrade Fallow to add to it.")
    return shaped(found, schema)
