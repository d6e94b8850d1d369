"""From the replays to the advice: the options by cost, what costs nothing, and when to buy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from fallow.capacity.causes import obstacle_to, waits_for
from fallow.capacity.costs import all_have_power, by_cost, cost_a_year, totals
from fallow.capacity.curves import curve_of
from fallow.capacity.gpu_types import GpuType
from fallow.capacity.options import CapacityOptions
from fallow.capacity.replays import Replays
from fallow.capacity.result import Capacity, FreeStep, Option, Purchase, TypeAdvice, Verdict
from fallow.capacity.search import Found, Search, Tried
from fallow.capacity.strategies import emptier_types, free_strategies, move_of, purchase_strategies
from fallow.model.notices import Notice
from fallow.model.units import YEAR
from fallow.recommend.plan import Step

_CHECKS_A_YEAR, _MOST_CHECKS = 4, 6


class CapacityStudy:
    """`record` is the result before any replay of other hardware: each of today's types with its wait and its grade."""

    def __init__(
        self, record: Capacity, types: Mapping[str, GpuType], replays: Replays, options: CapacityOptions
    ) -> None:
        self._record, self._types, self._replays, self._options = record, types, replays, options
        self._load, self._notices = options.load_after(options.years), list(record.notices)
        self._judged = tuple(row.gpu_type for row in record.by_gpu_type if row.gpus and not self._is_doubted(row))

    def conclude(self, plan_steps: Callable[[], Sequence[Step]]) -> Capacity:
        """`plan_steps` takes many replays, and is called only if the target is missed."""
        strategies = purchase_strategies(self._types, self._options, self._replays.today)
        searches = [Search(self._replays, strategy, self._load, self._judged) for strategy in strategies]
        tried = [(search, search.fewest()) for search in searches]
        fewest_unmet = min((found.unmet for _, found in tried), key=len)
        ranked = by_cost([pair for pair in tried if pair[1].unmet == fewest_unmet], self._types, self._record.costs)
        search, found = ranked[0]
        rows = tuple(self._advice(row, (search, found), tried) for row in self._record.by_gpu_type)
        buys = any(found.nodes.values())
        verdict: Verdict = "buy" if buys else "unreachable" if found.unmet else "enough"
        free = list(self._free(search, found, plan_steps())) if buys or found.unmet else []
        counts_power = all_have_power(ranked, self._types)
        options = [self._option(*pair, counts_power) for pair in ranked]
        distinct = [own for nth, own in enumerate(options) if all(own.purchases != o.purchases for o in options[:nth])]
        return replace(
            self._record,
            verdict="unknown" if verdict == "enough" and any(row.obstacle for row in rows if row.gpus) else verdict,
            basis="assumed" if self._options.retire else self._record.basis,
            by_gpu_type=rows,
            schedule=tuple(self._schedule(search, found)),
            options=tuple(distinct) if buys else (),
            free_options=tuple(_beside(self._option(*pair, counts_power), options[0]) for pair in free),
            counts_power=counts_power,
            notices=tuple(self._notices),
        )

    def _is_doubted(self, row: TypeAdvice) -> bool:
        """A type that fits poorly, or has too few jobs to tell, gets no number unless it clearly has enough."""
        if (row.mean_wait_s or 0) > self._options.target_wait_s:
            return row.grade in (None, "poor")
        return row.grade == "poor" and (self._load > 1 or bool(self._options.retire))

    def _option(self, search: Search, found: Found, counts_power: bool) -> Option:
        strategy, (price, watts) = search.strategy, totals(found, self._types)
        purchases = tuple(self._purchase(name, nodes) for name, nodes in found.nodes.items() if nodes)
        rests_on_people = strategy.moves or any(step.basis == "assumed" for step in strategy.steps)
        is_new = any(self._types[own.gpu_type].speedup for own in purchases)
        after, before = search.worst_wait(found.nodes), search.worst_wait({})
        moved = search.waits({}) if strategy.moves else None
        return Option(
            basis="assumed" if rests_on_people or is_new or self._options.retire else self._record.basis,
            purchases=purchases,
            meets_target=not found.unmet,
            mean_wait_s=after.mean_s if after else None,
            wait_without_purchase_s=before.mean_s if before else None,
            is_queue_growing=bool(before and before.is_growing and before.mean_s > self._options.target_wait_s),
            price=price,
            power_kw=watts and watts / 1000,
            cost_a_year=cost_a_year(found, self._types, self._record.costs, counts_power),
            steps=tuple(
                FreeStep(step.change, step.is_decision, step.job_changes, step.together.sharing)
                for step in strategy.steps
            ),
            moves=strategy.moves,
            moved_jobs=moved.moved_jobs if moved else None,
            added_run_s=moved.added_run_s if moved else None,
        )

    def _purchase(self, name: str, nodes: int, by: datetime | None = None) -> Purchase:
        return Purchase(name, nodes * self._types[name].node_gpus, nodes, by)

    def _free(self, chosen: Search, found: Found, steps: Sequence[Step]) -> Iterator[Tried]:
        strategy, moves = chosen.strategy, []
        crowded = [pool for pool, name in strategy.buys.items() if found.nodes[name] or pool in found.unmet]
        for name in crowded:
            targets = emptier_types(strategy, name, self._judged)
            if move := move_of(strategy, name, targets):
                moves.append(move)
            elif targets:
                text = "An emptier type could take some jobs for nothing, but its speed is unknown. Give --slowdown."
                self._notices.append(Notice("warning", text, tuple(target.name for target in targets)))
        # A backlog adds work, and shortens nobody's wait.
        for free in free_strategies(
            strategy, tuple(step for step in steps if not step.change.backlog_pct), tuple(moves)
        ):
            search = replace(chosen, strategy=free)
            yield search, search.fewest(found.nodes)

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
                if had[name] > before:
                    yield self._purchase(name, had[name] - before, by)

    def _advice(self, row: TypeAdvice, chosen: Tried, tried: list[Tried]) -> TypeAdvice:
        (search, found), name, kind = chosen, row.gpu_type, self._types[row.gpu_type]
        if (name if kind.gpus else kind.like) not in self._judged:
            return replace(row, obstacle="poor_fit")
        row = replace(row, add_gpus=found.nodes.get(name, 0) * kind.node_gpus)
        if row.grade == "poor":
            return row
        own = next((pair for pair in (chosen, *tried) if name in pair[1].nodes), chosen)
        row = replace(row, curve=curve_of(kind, *own))
        if kind.like is not None and kind.like in own[1].unmet:
            is_unused = not own[0].waits({name: 1}).moved_jobs
            return replace(row, obstacle="too_large" if is_unused else obstacle_to(*own, kind.like)[0], curve=None)
        if kind.gpus:
            scarce, relieved_s = waits_for(self._replays, name)
            row = replace(row, waits_for=scarce, relieved_mean_wait_s=relieved_s)
            if (successor := search.strategy.successor(name)) is not None:
                row = replace(row, replaced_by=successor, slowdown=search.strategy.slowdown(name, successor))
        if name in found.unmet:
            obstacle, least_s = obstacle_to(search, found, name)
            return replace(row, add_gpus=row.add_gpus or None, obstacle=obstacle, least_wait_s=least_s)
        if name not in found.nodes:
            return row
        least, most = search.spread(name, found)
        return replace(row, add_gpus_range=(least * kind.node_gpus, None if most is None else most * kind.node_gpus))


def _beside(free: Option, chosen: Option) -> Option:
    """Says whether the free option leaves less to buy than the chosen one, or meets a target that this misses."""
    if free.cost_a_year is None or chosen.cost_a_year is None:
        is_less = sum(own.gpus for own in free.purchases) < sum(own.gpus for own in chosen.purchases)
    else:
        is_less = free.cost_a_year < chosen.cost_a_year
    return replace(free, saves=free.meets_target and (is_less or not chosen.meets_target))
