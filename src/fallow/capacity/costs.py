"""What a purchase costs."""

from collections.abc import Mapping, Sequence

from fallow.capacity.gpu_types import GpuType
from fallow.capacity.search import Found, Tried
from fallow.config import Costs


def totals(found: Found, types: Mapping[str, GpuType]) -> tuple[float | None, float | None]:
    """The price and the watts, each if it is known for every type that is bought."""
    bought = [(types[name], nodes * types[name].node_gpus) for name, nodes in found.nodes.items() if nodes]
    prices, watts = [kind.price for kind, _ in bought], [kind.watts for kind, _ in bought]

    def total(each: list[float | None]) -> float | None:
        return None if None in each else sum((own or 0) * gpus for own, (_, gpus) in zip(each, bought, strict=True))

    return total(prices), total(watts)


def all_have_power(tried: Sequence[Tried], types: Mapping[str, GpuType]) -> bool:
    """Power counts for every option or for none, so that a type does not win because its power is unknown."""
    return all(totals(found, types)[1] is not None for _, found in tried)


def cost_a_year(found: Found, types: Mapping[str, GpuType], costs: Costs, counts_power: bool) -> float | None:
    price, watts = totals(found, types)
    if price is None or (counts_power and watts is None):
        return None
    return costs.owning_a_year(price) + (costs.power_a_year(watts or 0) if counts_power else 0)


def by_cost(tried: Sequence[Tried], types: Mapping[str, GpuType], costs: Costs) -> list[Tried]:
    """Cheapest first. Unless all have a price, they keep their order."""
    counts_power = all_have_power(tried, types)
    yearly = [cost_a_year(found, types, costs, counts_power) for _, found in tried]
    order = range(len(tried)) if None in yearly else sorted(range(len(tried)), key=lambda nth: yearly[nth] or 0)
    return [tried[nth] for nth in order]
