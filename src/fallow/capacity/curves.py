"""Each type's wait against its number of GPUs."""

from dataclasses import replace

import polars as pl

from fallow.capacity.gpu_types import GpuType
from fallow.capacity.replays import Setup
from fallow.capacity.search import Found, Search
from fallow.replay.changes.add_gpus import AddGpus, MoreGpus

_SCHEMA = {
    "load_pct": pl.Float64,
    "is_planned": pl.Boolean,
    **dict.fromkeys(("gpus", "add_gpus"), pl.Int64),
    **dict.fromkeys(("mean_wait_s", "low_wait_s", "high_wait_s", "all_jobs_mean_wait_s"), pl.Float64),
}
_STEPS, _FINEST_SHARE = 6, 0.03


def curve_of(kind: GpuType, search: Search, found: Found) -> pl.DataFrame:
    """Today's demand and cluster with only this type resized, as `whatif --add-gpus` replays it. Then, if that differs,
    the planned demand with the rest of what `found` buys.
    """
    strategy, count = search.strategy, found.nodes.get(kind.name, 0)
    setups: dict[tuple[bool, int], Setup] = {}
    is_other = search.load != 1 or strategy.setup({}, 1).changes or not kind.gpus
    if kind.gpus:
        today = replace(search, load=1)
        for nodes in _sizes(kind, min(0, today.least_that_keeps_up(kind)), count):
            more = (AddGpus((MoreGpus(kind.name, nodes * kind.node_gpus),)),)
            setups[False, nodes] = Setup(1, more if nodes else ())
    if is_other and kind.name in found.nodes:
        for nodes in _sizes(kind, min(count, search.least_that_keeps_up(kind)), count):
            setups[True, nodes] = strategy.setup({**found.nodes, kind.name: nodes}, search.load)
    search.replays.run(setups.values())
    rows, served = [], [pool for pool, own in strategy.buys.items() if own == kind.name]
    for (is_planned, nodes), setup in setups.items():
        waits, added = search.replays[setup], nodes * kind.node_gpus
        own = [waits.by_pool[pool] for pool in (served if is_planned else [kind.name]) if pool in waits.by_pool]
        # Without its largest jobs a cluster waits less, which says nothing about its size.
        if own and not waits.unfit:
            wait, load_pct = max(own, key=lambda wait: wait.mean_s), round(100 * (setup.load - 1), 2)
            figures = wait.mean_s, wait.low_s, wait.high_s, waits.all_jobs_s if setup.load == 1 else None
            rows.append((load_pct, is_planned, kind.gpus + added, added, *figures))
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _sizes(kind: GpuType, least: int, needed: int) -> list[int]:
    """Numbers of nodes to add, from a little under today's or the `least` to a little over what is `needed`."""
    step = max(1, round(_FINEST_SHARE * kind.nodes), -(-(needed - max(0, least)) // _STEPS))
    counts = {*range(-2 * step, max(needed + 2 * step, 4 * step) + 1, step), needed, needed - 1}
    return sorted(count for count in counts if count >= least and kind.gpus + count * kind.node_gpus >= bool(kind.gpus))
