"""A profile's tables. `time_s` is all ranks' time. docs/output.md describes the columns."""

import numpy as np
import polars as pl

from fallow.mpi.split import EDGES_S, Split

_LISTED_SYNCS = 1000
c = pl.col


def by_rank(split: Split) -> pl.DataFrame:
    """A row for each rank. `last_pct` is null if under a tenth of the waiting is in collectives."""
    met = split.meetings.filter("all_met")
    met = met.filter((c("wait_s") * c("weight")).sum() >= 0.1 * split.ranks["wait_s"].to_numpy().sum())
    lasts = met.group_by("rank").agg(last_pct=100 * (c("is_last") * c("weight")).sum() / c("weight").sum())
    return split.ranks.join(lasts, on="rank", how="left", maintain_order="left").select(
        "rank",
        "node",
        "calls",
        "run_s",
        "wait_s",
        transfer_s=(c("mpi_s") - c("wait_s")).clip(0),
        wait_pct=100 * c("wait_s") / c("time_s"),
        last_pct="last_pct",
    )


def by_call(sites: pl.DataFrame, time_s: float) -> pl.DataFrame:
    return _summed(sites, ["call"], time_s)


def by_site(sites: pl.DataFrame, meetings: pl.DataFrame, time_s: float) -> pl.DataFrame:
    """A row for each call and source line. The compiler may make several sites of one line, and these are merged."""
    sites = _named(sites)
    keys = ["call", "site", "function", "is_caller", "file", "line"]
    # The rank to blame at a site is the last arriver that caused the most waiting there.
    lasts = meetings.filter("all_met").with_columns(last_rank=c("rank").filter("is_last").first().over("id"))
    places = sites.select("rank", "number", place="site")
    lasts = lasts.join(places, left_on=["rank", "site"], right_on=["rank", "number"])
    caused = lasts.group_by("call", "place", "last_rank").agg(caused=(c("wait_s") * c("weight")).sum())
    worst = (
        caused.sort("caused", "last_rank")
        .group_by("call", site="place")
        .agg(c("last_rank").last(), last_rank_pct=(100 * c("caused").last() / c("caused").sum()).fill_nan(None))
    )
    return _summed(sites, keys, time_s).join(worst, on=["call", "site"], how="left", maintain_order="left")


def stuck_ranks(stuck: pl.DataFrame, sites: pl.DataFrame) -> pl.DataFrame:
    places = _named(sites).join(stuck, left_on=["rank", "number"], right_on=["rank", "site"])
    return places.select("rank", "call", "site", "function", "is_caller", "file", "line", "stuck_s").sort("rank")


def _named(sites: pl.DataFrame) -> pl.DataFrame:
    """`site` becomes a name, and its number moves to `number`."""
    address = c("offset").map_elements(lambda offset: f"+{offset:#x}", pl.String)
    short = c("module").str.split("/").list.last()
    sites = sites.with_columns(
        site=pl.when(c("line").is_not_null())
        .then(pl.format("{}:{}", c("file").str.split("/").list.last(), "line"))
        .when(c("module").str.contains("/mpi4py/", literal=True))
        .then(pl.lit("mpi4py"))
        .when(c("module") == "")
        .then(pl.lit("other places"))
        .otherwise(short + address),
        number="site",
    )
    return sites.with_columns(pl.when(c("site") != "mpi4py").then(c("function")))


def wait_lengths(lengths: pl.DataFrame, time_s: float) -> pl.DataFrame:
    classes = np.searchsorted(EDGES_S, lengths["each_s"].to_numpy(), side="right").clip(min=1) - 1
    waits, wait_s = (np.bincount(classes, lengths[name].to_numpy(), len(EDGES_S)) for name in ("waits", "wait_s"))
    edges = [float(f"{edge:.1g}") for edge in EDGES_S]
    table = pl.DataFrame({"from_s": edges, "to_s": [*edges[1:], None], "waits": waits, "wait_s": wait_s})
    return table.cast({"waits": pl.Int64, "wait_s": pl.Float64}).with_columns(wait_pct=100 * c("wait_s") / time_s)


def synchronisations(meetings: pl.DataFrame) -> pl.DataFrame:
    """The sampled collectives with the most waiting, in order of time."""
    last = c("call", "at_s", "rank").filter("is_last").first()
    each = meetings.filter("all_met").group_by("id").agg(last, ranks=pl.len(), wait_s=c("wait_s").sum())
    each = each.top_k(_LISTED_SYNCS, by="wait_s").sort("at_s", "rank")
    return each.select("at_s", "call", "ranks", last_rank="rank", wait_s="wait_s")


def _summed(sites: pl.DataFrame, keys: list[str], time_s: float) -> pl.DataFrame:
    # A call through mpi4py is first looked up by its place there, which is then left unused.
    sums = (
        sites.filter(c("calls") > 0)
        .group_by(keys)
        .agg(
            c("calls", "wait_s").sum(),
            transfer_s=(c("time_s") - c("wait_s")).sum().clip(0),
            wait_pct=100 * c("wait_s").sum() / time_s,
        )
    )
    return sums.sort("wait_s", "transfer_s", *keys, descending=[True, True, *[False] * len(keys)])
