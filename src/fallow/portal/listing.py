"""The columns by which jobs are listed, in about 100 bytes a job, and searching millions of them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from fallow.analysis.findings.rules import RULES
from fallow.analysis.usage.totals import ENTERED, LEFT
from fallow.model.errors import InputError
from fallow.model.jobs.table import TIME
from fallow.model.options import Filter
from fallow.model.units import listed
from fallow.slurm.ids import parse_state

c = pl.col
_LABELS, _NAMES, _NODES = (pl.Categories(f"portal {kind}") for kind in ("labels", "names", "nodes"))
_CODED = {
    **dict.fromkeys(("user", "account", "partition", "qos", "state", "gpu_type", "findings", "rule"), _LABELS),
    "name": _NAMES,
    "node_list": _NODES,
}
_TIMES = ("submit", "start", "end")
_COUNTS = ("wait_s", "run_s", "nodes", "gpus")
FIGURES = {"gpu_busy_pct": 2, "sm_active_pct": 2, "gpu_hours": 4, "wasted_gpu_hours": 4}
COLUMNS = (
    *("job_id", "job_id_raw", "user", "account", "partition", "qos", "name", "state", *_TIMES, *_COUNTS),
    *("gpu_type", "node_list", *FIGURES, "findings"),
)
READ = (*COLUMNS, "eligible")
_SEARCHED, _MOST_WORDS = ("name", "user", "account"), 4
NEVER = 2**32 - 1
_ID = re.compile(r"([0-9]{1,10})([_+].*)?")


@dataclass(frozen=True)
class Search:
    """Each word of `text` is a job's id, or a part of its name, user or account. `sort` is as in `fallow jobs`."""

    where: Filter = field(default_factory=Filter)
    text: str = ""
    states: tuple[str, ...] = ()
    gpu_types: tuple[str, ...] = ()
    finding: str = ""
    sort: str = "-submit"

    def __post_init__(self) -> None:
        if self.sort.removeprefix("-") not in COLUMNS:
            raise InputError(f"the portal cannot sort by {self.sort!r}. It sorts by one of {listed(COLUMNS)}.")
        if self.finding and self.finding not in (names := [rule.name for rule in RULES]):
            raise InputError(f"there is no finding {self.finding!r}. The findings are {listed(names)}.")

    def condition(self) -> pl.Expr:
        (since, until), tests = self.where.seconds, [owned(self.where)]
        tests += [c("left") >= min(max(0, math.ceil(since)), NEVER)] if since else []
        tests += [c("entered") < min(max(0, math.ceil(until)), NEVER)] if until else []
        tests += [among("state", map(parse_state, self.states))] if self.states else []
        tests += [_has_item("gpu_type", self.gpu_types)] if self.gpu_types else []
        tests += [_has_item("findings", [self.finding])] if self.finding else []
        for word in self.text.split(maxsplit=_MOST_WORDS - 1):
            has_word = c("text").str.to_lowercase().str.contains(word.lower(), literal=True)
            tests.append(pl.any_horizontal(has_id(word), *(_matching(name, has_word) for name in _SEARCHED)))
        return pl.all_horizontal(tests)


class Bounds(NamedTuple):
    """The range of some jobs' times and ids, by which a search can skip them all."""

    first_entered: int
    last_entered: int
    last_left: int
    lowest_id: int
    highest_id: int

    def meets(self, since: float | None, until: float | None) -> bool:
        return (since is None or self.last_left >= int(since)) and (until is None or self.first_entered <= until)

    def may_have(self, job_id: str) -> bool:
        found = _ID.fullmatch(job_id)
        return not found or int(found[1]) > NEVER or self.lowest_id <= int(found[1]) <= self.highest_id


def bounds_of(jobs: pl.DataFrame) -> Bounds:
    ids = c("number", "job_id_raw")
    edges = (
        pl.min("entered"),
        pl.max("entered"),
        pl.max("left"),
        pl.min_horizontal(ids.min()),
        pl.max_horizontal(ids.max()),
    )
    return Bounds(*jobs.select(**dict(zip(Bounds._fields, edges, strict=True))).fill_null(0).row(0))


def coded(rows: pl.DataFrame) -> pl.DataFrame:
    """The frame in one chunk, with each text of its columns of names stored once.

    Constant columns are written out. They would else join into longer chunks, and each query would copy all.
    """
    rows = rows.cast({name: pl.Categorical(_CODED[name]) for name in rows.columns if name in _CODED})
    return pl.DataFrame([column.rechunk() for column in rows])


def compact(table: pl.DataFrame) -> pl.DataFrame:
    """From the job table's columns READ. `number` is the id's first number, and `left` is NEVER for a live job."""
    seconds = {name: c(name).dt.epoch("s") for name in _TIMES} | {"entered": ENTERED, "left": LEFT}
    small = table.with_columns(
        c("job_id_raw", *_COUNTS).cast(pl.UInt32, strict=False),
        c(*FIGURES).cast(pl.Float32),
        **{name: made.clip(0, NEVER).cast(pl.UInt32) for name, made in seconds.items()},
        number=c("job_id").str.extract("^([0-9]+)(?:$|[_+])").cast(pl.UInt32, strict=False),
        is_stale=pl.repeat(False, pl.len()),
    )
    return coded(small.select(*COLUMNS, "entered", "left", "number", "is_stale"))


def expanded(rows: pl.DataFrame) -> pl.DataFrame:
    """The COLUMNS, with the job table's types."""
    return rows.select(COLUMNS).with_columns(
        c("job_id_raw", *(name for name in COLUMNS if name in _CODED)).cast(pl.String),
        (c(_TIMES).cast(pl.Int64) * 1000).cast(TIME),
        c(_COUNTS).cast(pl.Int64),
        *(c(name).cast(pl.Float64).round_sig_figs(7).round(digits) for name, digits in FIGURES.items()),
    )


def among(column: str, names: Iterable[str]) -> pl.Expr:
    return _matching(column, c("text").is_in(pl.Series(list(names), dtype=pl.String).implode()))


def owned(where: Filter) -> pl.Expr:
    """As `owned_by`, for coded columns."""
    tests = [among(name, names) for name, names in (("user", where.users), ("account", where.accounts)) if names]
    tests += [_matching("qos", c("text").str.to_lowercase().is_in([q.lower() for q in where.qos]))] if where.qos else []
    tests += [_has_item("partition", where.partitions)] if where.partitions else []
    return pl.all_horizontal(tests) if tests else pl.lit(True)


def has_id(job_id: str) -> pl.Expr:
    """True for the job, and for all parts of an array or a heterogeneous job that has this number."""
    if not (found := _ID.fullmatch(job_id)) or (number := int(found[1])) > NEVER:
        return c("job_id") == job_id
    if found[2]:
        return (c("number") == number) & (c("job_id") == job_id)
    return (c("number") == number) | (c("job_id_raw") == number)


def _has_item(column: str, names: Iterable[str]) -> pl.Expr:
    """For columns that hold lists with commas."""
    return _matching(column, c("text").str.split(",").list.eval(pl.element().is_in(list(names))).list.any())


def _matching(column: str, test: pl.Expr) -> pl.Expr:
    """Tests each distinct `text` once. A coded column would keep for good any text that it is compared with."""
    marks = _CODED[column].to_series().to_frame("text").select(test.fill_null(False)).to_series()
    found, code = marks.arg_true(), c(column).cat.physical()
    if len(found) <= 4:
        return pl.any_horizontal([code == own for own in found] or [pl.lit(False)])
    return pl.lit(marks).gather(code)


def first_in_order(jobs: pl.DataFrame, wanted: pl.Expr, sort: str, count: int) -> tuple[pl.Series, int]:
    """The first `count` wanted rows, and how many there are. It sorts only those, and keeps ties in a fixed order."""
    name, descending = sort.removeprefix("-"), sort.startswith("-")
    key = c({"job_id": "number", "submit": "entered"}.get(name, name))
    key = pl.lit(_CODED[name].to_series().rank("ordinal")).gather(key.cat.physical()) if name in _CODED else key
    marks = jobs.select((wanted & ~c("is_stale")).fill_null(False)).to_series()
    rows, keys = marks.arg_true(), jobs.select(key).to_series().filter(marks)
    total = len(rows)
    if 0 < count < total:
        edge = _edge(keys, count, descending)
        is_ahead = keys.is_not_null() if edge is None else (keys > edge if descending else keys < edge).fill_null(False)
        ahead, tied = rows.filter(is_ahead), rows.filter(keys.eq_missing(edge))
        tied = tied.tail(count - len(ahead)) if descending else tied.head(count - len(ahead))
        rows = pl.concat([ahead, tied])
        keys = pl.concat([keys.filter(is_ahead), pl.repeat(edge, len(tied), dtype=keys.dtype, eager=True)])
    found = pl.DataFrame({"key": keys, "row": rows}).head(count)
    return found.sort("key", "row", descending=descending, nulls_last=True)["row"], total


def _edge(keys: pl.Series, count: int, descending: bool) -> float | None:
    """The key of the last of the first `count` rows."""
    if len(known := keys.drop_nulls()) < count:
        return None
    place = len(known) - count if descending else count - 1
    # Never in place: even a writable array from Polars can be the series' own memory.
    edge: float = np.partition(known.to_numpy(), place)[place].item()
    return edge
