"""What jobs wait for, found by replaying without one constraint at a time."""

from collections.abc import Mapping
from dataclasses import replace

from fallow.capacity.replays import NO_QUEUE_S, Relief, Replays, Setup
from fallow.capacity.result import Obstacle, Scarce
from fallow.capacity.search import Found, Search

_RELIEFS: Mapping[Scarce, tuple[Relief, ...]] = {
    "cpus": ("cpus",),
    "memory": ("memory",),
    "cpus_and_memory": ("cpus", "memory"),
    "limits": ("limits",),
    "downtime": ("downtime",),
}


def waits_for(replays: Replays, pool: str) -> tuple[Scarce | None, float | None]:
    """The constraint without which the type's jobs would wait under half as long, and that wait. Else it is the GPUs.

    None if they hardly wait.
    """
    today = replays[Setup()].by_pool.get(pool)
    if not today or today.mean_s < NO_QUEUE_S:
        return None, None
    setups = {name: Setup(reliefs=reliefs) for name, reliefs in _RELIEFS.items()}
    replays.run(setups.values())
    waits = {name: replays[setup].by_pool[pool].mean_s for name, setup in setups.items()}
    halved = {name: wait_s for name, wait_s in waits.items() if 2 * wait_s < today.mean_s}
    if halved.keys() & {"cpus", "memory"}:
        halved.pop("cpus_and_memory", None)
    return min(halved.items(), key=lambda item: item[1], default=("gpus", waits["cpus_and_memory"]))


def obstacle_to(search: Search, found: Found, pool: str) -> tuple[Obstacle, float | None]:
    """Why no purchase meets the target for the type's jobs, and their wait after the largest that was tried."""
    strategy = search.strategy
    kind = strategy.types[strategy.buys[pool]]
    setup = strategy.setup({**found.nodes, kind.name: search.most(kind)}, search.load)
    if pool in (waits := search.replays[setup]).unfit:
        return "too_large", None
    least_s = waits.by_pool[pool].mean_s
    for relief in ("limits", "downtime"):
        relieved_s = search.replays[replace(setup, reliefs=(relief,))].by_pool[pool].mean_s
        if relieved_s <= max(strategy.options.target_wait_s, least_s / 2):
            return relief, least_s
    return "scheduler" if least_s < NO_QUEUE_S else "bursts", least_s
