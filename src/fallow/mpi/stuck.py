"""A launch in which every rank waits in a call that does not return."""

from dataclasses import replace

import polars as pl

from fallow.model.samples.records import NS
from fallow.mpi.records import Ending, Nature, RankRecord

# A large exchange can keep all ranks in a call too. So a call must be this long, and this many times its usual.
_LEAST_NS, _TIMES_USUAL = 2 * NS, 5
_STUCK = {"rank": pl.Int64, "site": pl.Int64, "stuck_s": pl.Float64}


def without_deadlock(records: list[RankRecord]) -> tuple[list[RankRecord], pl.DataFrame]:
    """If all ranks are stuck: their records up to then, and where each is. That time is no ordinary waiting."""
    if len(records) < records[0]["size"] or not all(map(_is_stuck, records)) or _have_met(records):
        return records, pl.DataFrame(schema=_STUCK)
    rows = [(record["rank"], record["open_site"], (record["end"] - record["open_since"]) / NS) for record in records]
    return list(map(_before_last_call, records)), pl.DataFrame(rows, _STUCK, orient="row")


def _is_stuck(record: RankRecord) -> bool:
    if record["ending"] != Ending.RUNNING or record["open_is_busy"] or not 0 <= record["open_site"] < len(record.sites):
        return False
    site = record.sites[record["open_site"]]
    usual_ns = int(site["time"]) / max(1, int(site["calls"]))
    return record["end"] - record["open_since"] >= max(_LEAST_NS, _TIMES_USUAL * usual_ns)


def _have_met(records: list[RankRecord]) -> bool:
    """Whether all are in one collective, where none waits for another."""
    places = {(*r.sites[["nature", "call"]][r["open_site"]].item(), r["last_meeting"]) for r in records}
    return len(places) == 1 and places.pop()[0] >= Nature.GATED_COLLECTIVE


def _before_last_call(record: RankRecord) -> RankRecord:
    header = record.header.copy()
    header["end"], header["open_site"] = header["open_since"], -1
    # How much of the queueing came before that is not known.
    header["off_core"] = 0
    return replace(record, header=header)
