"""The one rule by which a measurement is tied to Slurm's record of a run. docs/formats.md states it."""

import re
from collections.abc import Callable
from functools import lru_cache

import polars as pl

from fallow.slurm.hostlist import hosts_if_valid, short_name

# Nodes' clocks and the controller's can differ a little, and a prolog runs before the job starts.
_SLACK = pl.duration(seconds=30)
# Matches a scrape target's address, which says nothing of Slurm's name for the node.
_ADDRESS = re.compile(r"localhost|[\d.]+|.*:.*")
# Users who could be anyone: in a container, `watch` often runs as root.
_ANYONE = ("root", "nobody")
# sacct's fixed-width output ends a value with this where it cuts it.
_CUT = "+"
MATCHED_BY = ("job_id", "job_id_raw", "cluster", "node_list", "start", "end", "user")
c = pl.col


def same_node(seen: str | None, node_list: str | None) -> bool | None:
    """Whether a measurement's node is one of a job's, or None if that cannot be told. Either may lack its domain."""
    if not seen or not node_list or node_list.endswith(_CUT) or not (hosts := _hosts(node_list)):
        return None
    seen = seen.lower()
    for host in hosts.get(short_name(seen), ()):
        if f"{host}.".startswith(f"{seen}.") or f"{seen}.".startswith(f"{host}."):
            return True
    return None if _ADDRESS.fullmatch(seen) else False


def same_user(seen: str | None, recorded: str | None) -> bool | None:
    """Whether two user names match, or None if that cannot be told, as when one machine gives only the uid."""
    if not seen or not recorded:
        return None
    seen, recorded = _login(seen), _login(recorded)
    if seen == recorded or (recorded.endswith(_CUT) and seen.startswith(recorded[:-1])):
        return True
    return None if seen in _ANYONE or recorded == "nobody" or seen.isdecimal() != recorded.isdecimal() else False


def telling_user(seen: pl.Expr) -> pl.Expr:
    """A measurement's user in one spelling, or null if it could be anyone."""
    login = seen.str.to_lowercase().str.replace_all(r"^.*\\|@.*$", "")
    return pl.when(~login.is_in(_ANYONE), ~login.str.contains("^[0-9]+$")).then(login)


def match_records(rows: pl.DataFrame, jobs: pl.DataFrame, others: pl.DataFrame | None = None) -> pl.DataFrame:
    """For each of `rows` whose id and time fit some run: its `row`, and as `record` that run's row in `jobs`.

    `record` is null where node or user disagree, or where the runs of two clusters or users fit equally well.
    `others` are other clusters' jobs, numbered after `jobs`. They compete for the rows that name no `cluster`.
    """
    middle = c("start") + (c("end") - c("start")) / 2
    is_named = c("cluster").is_not_null() if "cluster" in rows.columns else pl.lit(False)
    rows = rows.select("job_id", "job_id_raw", "node", "user", middle=middle, is_named=is_named).with_row_index("row")
    runs = pl.concat(part.select(MATCHED_BY) for part in (jobs, others) if part is not None).rename({"user": "owner"})
    first, last = rows.select(first=pl.min("middle") - _SLACK, last=pl.max("middle") + _SLACK)
    runs = runs.with_row_index("record").filter(c("start") <= last, (c("end") >= first).fill_null(True))
    inside = (c("middle") >= c("start") - _SLACK) & (c("middle") <= c("end") + _SLACK).fill_null(True)
    ids = ("job_id_raw", "job_id")
    pairs = pl.concat(
        rows.select(pl.exclude(ids), id=name)
        .join(runs.select(pl.exclude(ids), id=name), on="id")
        .filter(inside, (c("record") < jobs.height) | ~c("is_named"))
        .with_columns(by_raw_id=name == "job_id_raw")
        for name in ids
    )
    pairs = _compared(pairs, "node", "node_list", same_node)
    pairs = _compared(pairs, "user", "owner", same_user)
    verdicts = c("same node", "same user")
    fitting = pairs.filter(pl.all_horizontal(verdicts.fill_null(True)))
    # The raw id comes first, because a job can forge the other.
    evidence = 3 * c("by_raw_id") + pl.sum_horizontal(verdicts)
    best = fitting.with_columns(evidence=evidence).filter(c("evidence") == pl.max("evidence").over("row"))
    chosen = best.sort(c("middle") >= c("start"), "start", descending=True).unique("row", keep="first")
    rivals = best.join(chosen.select("row", "cluster", "owner"), on="row", suffix=" chosen")
    rivals = rivals.filter((c("cluster") != c("cluster chosen")) | (c("owner") != c("owner chosen")))
    chosen = chosen.select("row", "record").join(rivals, on="row", how="anti")
    return pairs.select(c("row").unique()).join(chosen, on="row", how="left")


def _compared(
    pairs: pl.DataFrame, seen: str, recorded: str, same: Callable[[str | None, str | None], bool | None]
) -> pl.DataFrame:
    """Adds the column `same SEEN` with the result of `same`. Each distinct pair of values is compared only once."""
    values = pairs.select(seen, recorded).drop_nulls().unique().sort(recorded)
    verdicts = pl.Series(f"same {seen}", [same(*pair) for pair in values.iter_rows()], pl.Boolean)
    return pairs.join(values.with_columns(verdicts), on=[seen, recorded], how="left")


@lru_cache(maxsize=16)
def _hosts(node_list: str) -> dict[str, list[str]]:
    """The hosts of a node list, grouped by short name."""
    hosts: dict[str, list[str]] = {}
    for host in hosts_if_valid(node_list.lower()):
        hosts.setdefault(short_name(host), []).append(host)
    return hosts


def _login(user: str) -> str:
    """The login name without the domain that a directory service may add on one machine and not on another."""
    return user.lower().rpartition("\\")[2].partition("@")[0]
