"""The fewest nodes with which every type's jobs meet the target."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from fallow.capacity.gpu_types import GpuType
from fallow.capacity.replays import Replays, Wait, Waits
from fallow.capacity.strategies import Strategy

# The search gives up once it has added this many times today's GPUs, times the growth in demand.
MOST_TIMES = 10


@dataclass(frozen=True)
class Found:
    """The `nodes` to add of each type. No purchase meets the target for the jobs of the `unmet` types."""

    nodes: Mapping[str, int]
    unmet: frozenset[str]


@dataclass(frozen=True)
class Search:
    """Only the jobs of the `judged` types are held to the target."""

    replays: Replays
    strategy: Strategy
    load: float
    judged: tuple[str, ...]

    def waits(self, nodes: Mapping[str, int]) -> Waits:
        return self.replays[self.strategy.setup(nodes, self.load)]

    def worst_wait(self, nodes: Mapping[str, int]) -> Wait | None:
        """The wait of the type whose jobs wait longest. None if some jobs cannot run."""
        own = (self._wait(pool, nodes) for pool in self.judged)
        return None if self.waits(nodes).unfit else max(own, key=lambda wait: wait.mean_s, default=None)

    def most(self, kind: GpuType) -> int:
        served = sum(self.strategy.types[name].gpus for name, own in self.strategy.buys.items() if own == kind.name)
        return math.ceil(MOST_TIMES * self.load * served / kind.node_gpus / min(1, kind.speedup or 1))

    def least_that_keeps_up(self, kind: GpuType) -> int:
        """With fewer nodes than these, the type's own jobs alone would bring more work than it can do."""
        busy = kind.use.offered_pct / 100 * kind.gpus * self.load if kind.use else 0
        return math.ceil((busy - kind.gpus) / kind.node_gpus)

    def fewest(self, guess: Mapping[str, int] | None = None) -> Found:
        """Buys for the jobs that wait longest until all meet the target, and then drops what is not needed."""
        strategy, unmet = self.strategy, set[str]()
        # A replay of an overloaded cluster is slow, so the search starts where the queues can drain.
        nodes = {kind.name: max(0, self.least_that_keeps_up(kind)) for kind in strategy.bought}
        nodes = {name: max(count, (guess or {}).get(name, 0)) for name, count in nodes.items()}
        while missed := [name for name in self.judged if name not in unmet and not self._meets(name, nodes)]:
            pool = max(missed, key=lambda name: self._wait(name, nodes).mean_s)
            name = strategy.buys[pool]
            if (count := self._fewest(name, nodes, partial(self._meets, pool))) is None:
                unmet.add(pool)
            else:
                nodes[name] = count

        def all_meet(counts: Mapping[str, int]) -> bool:
            return all(self._meets(pool, counts) for pool in self.judged if pool not in unmet)

        for name in nodes:
            nodes[name] = self._fewest(name, nodes, all_meet) or 0
        return Found(nodes, frozenset(unmet))

    def spread(self, name: str, found: Found) -> tuple[int, int | None]:
        """The type's nodes at the two ends of its waits' ranges."""
        pools = [pool for pool in self.judged if self.strategy.buys[pool] == name and pool not in found.unmet]
        target_s = self.strategy.options.target_wait_s

        def at_best(nodes: Mapping[str, int]) -> bool:
            return all(self._wait(pool, nodes).low_s <= target_s for pool in pools)

        def at_worst(nodes: Mapping[str, int]) -> bool:
            return all(self._wait(pool, nodes).high_s <= target_s for pool in pools)

        count, (least, most) = found.nodes[name], (self._fewest(name, found.nodes, end) for end in (at_best, at_worst))
        return count if least is None else min(count, least), None if most is None else max(count, most)

    def _wait(self, pool: str, nodes: Mapping[str, int]) -> Wait:
        waits = self.waits(nodes)
        return Wait(math.inf, math.inf, math.inf) if pool in waits.unfit else waits.by_pool.get(pool, Wait(0, 0, 0))

    def _meets(self, pool: str, nodes: Mapping[str, int]) -> bool:
        return self._wait(pool, nodes).mean_s <= self.strategy.options.target_wait_s

    def _fewest(
        self, name: str, nodes: Mapping[str, int], is_enough: Callable[[Mapping[str, int]], bool]
    ) -> int | None:
        """The fewest nodes of one type that are enough, found by doubling steps away from `nodes` and then halving."""

        def enough(count: int) -> bool:
            return count >= 0 and is_enough({**nodes, name: count})

        low = high = nodes[name]
        most, step = max(high, self.most(self.strategy.types[name])), 1
        while enough(low):
            low, high, step = max(-1, low - step), low, 2 * step
        while not enough(high):
            if high == most:
                return None
            low, high, step = high, min(most, high + step), 2 * step
        return low + 1 + bisect_left(range(low + 1, high), True, key=enough)


Tried = tuple[Search, Found]
