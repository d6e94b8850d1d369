"""From the replays to the advice: the options by cost, what costs nothing, and when to buy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from fallow.capacity.causes import obstacle_to, waits_for
from fallow.capacity.curves import curve_of
from fallow.capacity.gpu_types import GpuType
from fallow.capacity.options import CapacityOptions
from fallow.capacity.replays import Replays
from fallow.capacity.result import Capacity, FreeStep, Option, Purchase, TypeAdvice, Verdict
from fallow.capacity.search import Found, Search
from fallow.capacity.strategies import free_strategies, moves_to_idle_types, purchase_strategies
from fallow.config import Costs
from fallow.model.units import MINUTE, YEAR
from fallow.recommend.plan import Step

_CHECKS_A_YEAR, _MOST_CHECKS = 4, 6


class CapacityStudy:
    """`record` is the result before any replay of other hardware: each of today's types with its wait and its grade."""

    def __init__(
        self, record: Capacity, types: Mapping[str, GpuType], replays: Replays, options: CapacityOptions, costs: Costs
    ) -> None:
        self._record, self._types, self._replays, self._options, self._costs = record, types, replays, options, costs
        self._load = options.load_after(options.years)
        self._recorded_s = {
            row.gpu_type: row.mean_wait_s or 0 for row in record.by_gpu_type if row.gpus and not self._is_doubted(row)
        }

    def conclude(self, plan_steps: Callable[[], Sequence[Step]]) -> Capacity:
        """`plan_steps` takes many replays, and is called only if the target is missed."""
        strategies = purchase_strategies(self._types, self._options, self._replays.today)
        searches = [Search(self._replays, strategy, self._load, self._recorded_s) for strategy in strategies]
        tried = [(search, search.fewest()) for search in searches]
        options = [self._option(*pair) for pair in tried]
        order = sorted(
            range(len(tried)), key=lambda nth: (len(tried[nth][1].unmet), *_cost(options[nth], options), nth)
        )
        search, found = tried[order[0]]
        rows = tuple(self._advice(row, (search, found), tried) for row in self._record.by_gpu_type)
        needs_more = any(found.nodes.values()) or found.unmet
        verdict: Verdict = "buy" if any(found.nodes.values()) else "unreachable" if found.unmet else "enough"
        shown = {options[nth].purchases: options[nth] for nth in order[::-1] if not tried[nth][1].unmet - found.unmet}
        return replace(
            self._record,
            verdict="unknown" if verdict == "enough" and any(row.obstacle for row in rows) else verdict,
            by_gpu_type=rows,
            schedule=tuple(self._schedule(search, found)),
            options=tuple(own for nth in order if (own := options[nth]).purchases and shown.get(own.purchases) is own),
            free_options=tuple(self._free_options(search, found, plan_steps())) if needs_more else (),
        )

    def _is_doubted(self, row: TypeAdvice) -> bool:
        """A type that the replay fits poorly gets no number, unless the record alone shows that it has enough."""
        is_unchanged = self._load <= 1 and not self._options.retire
        return row.grade == "poor" and not (is_unchanged and (row.mean_wait_s or 0) <= self._options.target_wait_s)

    def _option(self, search: Search, found: Found) -> Option:
        strategy, costs = search.strategy, self._costs
        purchases = tuple(self._purchase(name, nodes) for name, nodes in found.nodes.items() if nodes)
        bought = [(self._types[own.gpu_type], own.gpus) for own in purchases]
        price = sum(gpus * (kind.price or math.nan) for kind, gpus in bought)
        watts = sum(gpus * (kind.watts or math.nan) for kind, gpus in bought)
        yearly = costs.owning_a_year(price) + (0 if math.isnan(watts) else costs.power_a_year(watts))
        rests_on_people = strategy.moves or any(step.basis == "assumed" for step in strategy.steps)
        is_assumed = rests_on_people or self._options.retire or any(kind.speedup for kind, _ in bought)
        moved = search.waits({}) if strategy.moves else None
        return Option(
            "assumed" if is_assumed else self._record.basis,
            purchases,
            not found.unmet,
            search.worst_wait_s(found.nodes),
            search.worst_wait_s({}),
            *(_known(price), _known(watts / 1000), _known(yearly)),
            steps=tuple(FreeStep(step.change, step.is_decision) for step in strategy.steps),
            moves=strategy.moves,
            moved_jobs=moved.moved_jobs if moved else None,
            added_run_s=moved.added_run_s if moved else None,
        )

    def _purchase(self, name: str, nodes: int, by: datetime | None = None) -> Purchase:
        return Purchase(name, nodes * self._types[name].node_gpus, nodes, by)

    def _free_options(self, chosen: Search, found: Found, steps: Sequence[Step]) -> Iterator[Option]:
        crowded = [pool for pool, name in chosen.strategy.buys.items() if found.nodes[name] or pool in found.unmet]
        moves = [] if self._replays.today.pooled else list(moves_to_idle_types(chosen.strategy, crowded))
        # A backlog adds work, and shortens nobody's wait.
        steps = [step for step in steps if not step.change.backlog_pct]
        for strategy in free_strategies(chosen.strategy, steps, moves):
            search = replace(chosen, strategy=strategy)
            yield self._option(search, search.fewest(found.nodes))

    def _schedule(self, chosen: Search, final: Found) -> Iterator[Purchase]:
        """Nodes that are needed at one check must be there by the check before."""
        years, had = self._options.years, dict.fromkeys(final.nodes, 0)
        checks = min(_MOST_CHECKS, math.ceil(_CHECKS_A_YEAR * years)) if self._load > 1 else 1
        for nth in range(checks):
            if had == final.nodes:
                return
            search = replace(chosen, load=self._options.load_after(years * (nth + 1) / checks))
            found = final if nth + 1 == checks else search.fewest(had)
            by = self._record.until + timedelta(seconds=round(YEAR * years * nth / checks))
            for name, before in had.items():
                had[name] = max(before, min(found.nodes[name], final.nodes[name]))
                yield from [self._purchase(name, had[name] - before, by)] * (had[name] > before)

    def _advice(self, row: TypeAdvice, chosen: tuple[Search, Found], tried: list[tuple[Search, Found]]) -> TypeAdvice:
        (search, found), name, kind = chosen, row.gpu_type, self._types[row.gpu_type]
        if name not in self._recorded_s and (kind.gpus or kind.like not in self._recorded_s):
            return replace(row, obstacle="poor_fit")
        own = next((pair for pair in (chosen, *tried) if name in pair[1].nodes), chosen)
        row = replace(row, add_gpus=found.nodes.get(name, 0) * kind.node_gpus)
        if row.grade != "poor":
            row = replace(row, curve=curve_of(kind, *own))
        if not kind.gpus:
            return self._with_range(row, search, found)
        scarce, relieved_s = waits_for(self._replays, name) if row.grade != "poor" else (None, None)
        row = replace(row, waits_for=scarce, relieved_mean_wait_s=relieved_s, replaced_by=search.strategy.heir(name))
        if name not in found.unmet:
            return self._with_range(row, search, found)
        obstacle, least_s = obstacle_to(search, found, name)
        return replace(row, add_gpus=row.add_gpus or None, obstacle=obstacle, least_wait_s=least_s)

    def _with_range(self, row: TypeAdvice, search: Search, found: Found) -> TypeAdvice:
        if row.gpu_type not in found.nodes or row.grade == "poor":
            return row
        errors = {
            own.gpu_type: ((own.mean_wait_s or 0) + MINUTE) / ((own.replayed_mean_wait_s or 0) + MINUTE)
            for own in self._record.by_gpu_type
        }
        least, most = search.spread(row.gpu_type, found, errors)
        return replace(row, add_gpus_range=(least * row.node_gpus, None if most is None else most * row.node_gpus))


def _known(amount: float) -> float | None:
    return None if math.isnan(amount) else amount


def _cost(option: Option, among: Sequence[Option]) -> tuple[float, ...]:
    """The key by which options are ranked. Unless all have a price, they keep their order."""
    return (option.cost_a_year or 0,) if all(own.cost_a_year is not None for own in among) else ()
