"""Measurements in a store. Each node has a folder, and each source its own files in it."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from fallow.model.errors import FallowError
from fallow.model.samples import usage
from fallow.model.samples.recording import SOURCES
from fallow.model.samples.usage import Digest, merged
from fallow.model.units import DAY_MS
from fallow.store.access import make_folder, open_lock
from fallow.store.folder import write_if_changed
from fallow.store.parquet import encoded, read_sound, read_to_rewrite, reading
from fallow.store.states import folder_name
from fallow.system.locks import take_lock

RAW = {"samples": usage.SAMPLES, "host_samples": usage.HOST_SAMPLES}
DAILY = {
    "timeline": usage.USAGE,
    "summaries": usage.USAGE,
    "processes": usage.PROCESSES,
    "gaps": usage.GAPS,
    "periods": usage.PERIODS,
}
_ALL_DAYS = "", "\U0010ffff"


def node_folder(store: Path, node: str) -> Path:
    return store / "nodes" / folder_name(node)


@contextmanager
def locked_node(store: Path, node: str) -> Iterator[None]:
    """Keeps a node's monitor and an import apart. A failed lock is ignored: without locks, no import can run."""
    with ExitStack() as stack:
        with suppress(OSError, FallowError):
            make_folder(folder := node_folder(store, node))
            take_lock(stack.enter_context(open_lock(folder)), folder, wait=True)
        yield


def remove_partial_files(store: Path, node: str) -> None:
    with locked_node(store, node), suppress(OSError):
        for path in node_folder(store, node).rglob(".*.partial"):
            path.unlink(missing_ok=True)


def add_digest(store: Path, node: str, source: str, part: str, digest: Digest) -> None:
    """Stores a digest. Adding the same `part` again replaces it, so an interrupted write can be repeated."""
    folder = node_folder(store, node)
    for name, rows in (("samples", digest.samples), ("host_samples", digest.host_samples)):
        for day, found in _by_day(rows, "time"):
            first, last = found.select(first=pl.min("time"), last=pl.max("time")).row(0)
            path = folder / name / day / f"{first:%H%M%S}-{last:%H%M%S}.{source}.{part}.parquet"
            for earlier in set(path.parent.glob(f"*.{source}.{part}.parquet")) - {path}:
                earlier.replace(path)
            write_if_changed(path, encoded(rounded(found)))
    for name, rows in (("processes", digest.processes), ("gaps", digest.gaps), ("timeline", digest.timeline)):
        add_daily(store, node, name, source, part, rows)


def add_daily(store: Path, node: str, name: str, source: str, part: str, rows: pl.DataFrame) -> None:
    folder = node_folder(store, node)
    for day, found in _by_day(rows, "start"):
        path = folder / name / f"{day}.{source}.parquet"
        kept = read_to_rewrite(path, _with_part(name)).filter(pl.col("part") != part)
        both = pl.concat([kept, found.with_columns(part=pl.lit(part))])
        both = both.sort("gpu_uuid", "start", "part", maintain_order=True)
        # The timeline is written last, so a stretch in the timeline proves that all its other data is stored.
        if name == "timeline":
            write_if_changed(folder / "summaries" / path.name, encoded(merged(both, usage.SAME_HOLDING)))
        write_if_changed(path, encoded(both))


def remove_part(store: Path, node: str, source: str, part: str, span_ms: tuple[int, int]) -> None:
    """Removes a part's samples, and all that was made of them. The timeline goes last, so this can be repeated."""
    folder, is_own = node_folder(store, node), pl.col("part") == part
    for path in [path for name in RAW for path in folder.glob(f"{name}/*/*.{source}.{part}.parquet")]:
        path.unlink(missing_ok=True)
    gpus = covered(store, node, pl.DataFrame([("", *span_ms)], orient="row")).filter(is_own)["gpu_uuid"]
    # A period may have been found in a piece that began the day before.
    for day in sorted({day_of(ms) for ms in (*range(span_ms[0] - DAY_MS, span_ms[1], DAY_MS), span_ms[1])}):
        paths = {name: folder / name / f"{day}.{source}.parquet" for name in DAILY}
        rows = {name: read_to_rewrite(paths[name], _with_part(name)) for name in DAILY if name != "summaries"}
        start, end = pl.col("start").dt.epoch("ms"), pl.col("end").dt.epoch("ms")
        searched = pl.col("gpu_uuid").is_in(gpus.implode()) & (start < span_ms[1]) & (end > span_ms[0])
        kept = {name: found.filter(~(searched if name == "periods" else is_own)) for name, found in rows.items()}
        kept["summaries"] = merged(kept["timeline"], usage.SAME_HOLDING)
        for name in ("periods", "processes", "gaps", "summaries", "timeline"):
            if kept[name].height:
                write_if_changed(paths[name], encoded(kept[name]))
            else:
                paths[name].unlink(missing_ok=True)


def _with_part(name: str) -> pl.Schema:
    return pl.Schema({**DAILY[name], "part": pl.String()})


def nodes_by_gpu(store: Path, day: str) -> list[tuple[str, str]]:
    """The UUID and node of each GPU that was measured on a day."""
    with reading():
        homes = sorted((store / "nodes").iterdir()) if (store / "nodes").exists() else []
        paths = [
            path
            for home in homes
            for source in SOURCES
            if (path := home / f"summaries/{day}.{source}.parquet").exists()
        ]
    return read_sound(paths, pl.Schema({"gpu_uuid": pl.String(), "node": pl.String()})).drop_nulls().unique().rows()


def days_of(spans: pl.DataFrame) -> list[str]:
    return sorted({day_of(ms) for _, start, end in spans.iter_rows() for ms in (*range(start, end, DAY_MS), end)})


def covered(store: Path, node: str, spans: pl.DataFrame) -> pl.DataFrame:
    """The GPU time that the node's timeline already has on the days of `spans`, with each row's `part`."""
    rows = _timeline(_timeline_files(store, node, spans))
    return rows.drop_nulls("gpu_uuid").select("gpu_uuid", pl.col("start", "end").dt.epoch("ms"), "part")


def given_jobs(store: Path, node: str, part: str, spans: pl.DataFrame) -> pl.DataFrame:
    """Each `job_id` that an import gave some of a part to, with the `start` and `end` of that time."""
    rows = _timeline(_timeline_files(store, node, spans), "job_id", "job_start", "attributed_by")
    rows = rows.filter(part=part, attributed_by="given")
    runs = rows.group_by("job_id", "job_start").agg(pl.min("start"), pl.max("end")).sort("start")
    return runs.select("job_id", pl.col("start", "end").dt.epoch("ms"))


def monitored_until(store: Path, node: str) -> int | None:
    """The end of what the node's monitor has delivered, in Unix milliseconds."""
    latest = sorted((node_folder(store, node) / "timeline").glob("*.monitor.parquet"))[-1:]
    end: int | None = _timeline(latest).drop_nulls("gpu_uuid").select(pl.max("end").dt.epoch("ms")).item()
    return end


def _timeline_files(store: Path, node: str, spans: pl.DataFrame) -> list[Path]:
    folder = node_folder(store, node) / "timeline"
    return [path for day in days_of(spans) for path in folder.glob(f"{day}.*.parquet")]


def _timeline(paths: list[Path], *more: str) -> pl.DataFrame:
    names = ("gpu_uuid", "start", "end", *more)
    return read_sound(paths, pl.Schema({**{name: usage.USAGE[name] for name in names}, "part": pl.String()}))


def files_of(
    store: Path, name: str, nodes: Iterable[str] | None = None, days: tuple[str, str] = _ALL_DAYS
) -> list[Path]:
    """A table's files, of the first to the last of `days`."""
    with reading():
        homes = (
            _entries(store / "nodes") if nodes is None else [node_folder(store, node) for node in sorted(set(nodes))]
        )
        found = [path for home in homes for path in _entries(home / name, days)]
        found = [path for day in found for path in _entries(day)] if name in RAW else found
        return [path for path in found if path.suffix == ".parquet"]


def measured_nodes(store: Path) -> list[str]:
    with reading():
        return [unquote(name) for name in _names_in(store / "nodes")]


def _entries(folder: Path, days: tuple[str, str] = _ALL_DAYS) -> list[Path]:
    return [folder / name for name in _names_in(folder) if days[0] <= name[:10] <= days[1]]


def _names_in(folder: Path) -> list[str]:
    """Sorted, or none if expiry has just removed the folder. A Path for each of a year's files would be slow."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_daily(
    stores: Iterable[Path],
    name: str,
    span_ms: tuple[int, int] | None = None,
    nodes: Collection[str] | None = None,
    wanted: pl.Expr | None = None,
) -> pl.DataFrame:
    """The `wanted` rows of a table, of the days that a span touches."""
    return read_sound(_daily_files(stores, name, span_ms, nodes), DAILY[name], wanted)


def _daily_files(
    stores: Iterable[Path], name: str, span_ms: tuple[int, int] | None, nodes: Collection[str] | None = None
) -> list[Path]:
    days = (day_of(span_ms[0]), day_of(span_ms[1])) if span_ms else _ALL_DAYS
    return [path for store in stores for path in files_of(store, name, nodes, days)]


def measured_days(store: Path) -> tuple[str, str] | None:
    """The first and the last day for which the store has summaries."""
    days = sorted(path.name[:10] for path in files_of(store, "summaries"))
    return (days[0], days[-1]) if days else None


def rounded(rows: pl.DataFrame) -> pl.DataFrame:
    """Rounds percentages to half a point, rates to about 0.5% of their value, and memory and power to integers."""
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
