"""Prices without the site's own names."""

import re
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from fallow.analysis.cluster.anonymize import without_names
from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.notices import Notice
from fallow.pricing.advice import Pricing
from fallow.pricing.audit import Flaw

_NO_LINES = "Slurm's lines are left out. They need a source with the site's real names, and no --anonymize."


def renamed(pricing: Pricing, names: Mapping[str, Mapping[str, str]]) -> Pricing:
    """`names` has the aliases of each `user`, `account`, `partition` and `gpu_type`."""
    types = names["gpu_type"]

    def rows(table: pl.DataFrame | None, kind: str) -> pl.DataFrame | None:
        return None if table is None else table.with_columns(pl.col("name").replace_strict(names[kind], default=None))

    def flaw(found: Flaw) -> Flaw:
        own = sorted((name for name, alias in types.items() if alias != name), key=len, reverse=True)
        pattern = rf"(?<![^\s:])(?:{'|'.join(map(re.escape, own))})(?![^\s,])"
        text = re.sub(pattern, lambda name: types[name[0]], found.text) if own else found.text
        # A weight may be for a type that no node has.
        text = re.sub(r"(?<=gres/gpu:)\S+", lambda name: name[0] if name[0] in types.values() else "other", text)
        return Flaw(found.rule, names["partition"].get(found.partition, "unused" if found.partition else ""), text)

    bills, outlook, history = pricing.bills, pricing.outlook, pricing.history
    if history is not None:
        # A ledger may name types that the cluster no longer has.
        gone = history["side"].unique(maintain_order=True).to_list()
        former = {name: f"former{nth}" for nth, name in enumerate(gone, 1) if name != CPU_POOL}
        history = history.with_columns(pl.col("side").replace(former | dict(types)))
    pricing = without_lines(pricing)
    return replace(
        pricing,
        rates=tuple(replace(rate, gpu_type=types.get(rate.gpu_type, "")) for rate in pricing.rates),
        sides=tuple(replace(pool, name=types.get(pool.name, pool.name)) for pool in pricing.sides),
        partitions=(),
        audit=tuple(map(flaw, pricing.audit)),
        bills=bills
        and replace(bills, by_account=rows(bills.by_account, "account"), by_user=rows(bills.by_user, "user")),
        outlook=outlook and replace(outlook, periods=outlook.periods.with_columns(pl.col("side").replace(types))),
        history=history,
        notices=tuple(map(without_names, pricing.notices)),
    )


def without_lines(pricing: Pricing) -> Pricing:
    """Lines with aliases in them would be wrong in slurm.conf."""
    told = [Notice("note", _NO_LINES)] * bool(pricing.lines)
    return replace(pricing, lines=(), missing_tres=(), notices=(*pricing.notices, *told))
