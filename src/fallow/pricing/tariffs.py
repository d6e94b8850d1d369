"""Each partition's weights: what they are today, and what they become at other rates."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

import numpy as np
import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.cluster import UNTYPED, Cluster, Node, is_mig, share_of
from fallow.model.gpu_models import model_of
from fallow.model.jobs.table import RECORDED_BILLING, has
from fallow.model.units import rounded
from fallow.pricing import bills
from fallow.pricing.bills import OTHERS
from fallow.slurm.billing import DEFAULT, GPU, SHARD, Mode, Weight, Weights, gpu_weight, values_of
from fallow.slurm.site import Site

c = pl.col
Source = Literal["configured", "recorded", "unknown"]
_MOST_SHAPES, _NOTABLE = 5000, 0.05
_NOT_PRICED = ("user", "account", "qos", "submit", "eligible", "start", "run_s", "node_list", "charged_hours")


@dataclass(frozen=True)
class Offer:
    """A partition: its nodes, and its weights today.

    `were_other` means that the log was billed by other weights. `earlier` has those, if they can be recovered.
    """

    name: str
    nodes: tuple[Node, ...]
    weights: Weights
    source: Source
    hours: Mapping[str | None, float] = field(default_factory=dict)
    were_other: bool = False
    earlier: Weights | None = None

    @property
    def gres(self) -> Counter[str]:
        return sum((Counter(node.gres) for node in self.nodes), Counter[str]())

    @property
    def is_free_on_purpose(self) -> bool:
        values = values_of(self.weights)
        return not any(values.values()) or (values.get(GPU) == 0 and not any(values[t] for t in values if GPU in t))

    @property
    def shards_per_gpu(self) -> int | None:
        return Cluster("file", self.nodes).shards_per_gpu


class Offers:
    """All partitions. `unit` is the weight of a core: sites scale all weights up, because Slurm truncates."""

    def __init__(self, each: Sequence[Offer], mode: Mode) -> None:
        self._each, self.mode = each, mode
        ordered = [*filter(None, [self.main(CPU_POOL)]), *(offer for offer in each if not offer.gres), *each]
        self.unit = next((weight for offer in ordered if (weight := values_of(offer.weights).get("cpu"))), 1)

    def __iter__(self) -> Iterator[Offer]:
        return iter(self._each)

    def main(self, pool: str) -> Offer | None:
        """The partition that did most of a pool's work, or has most of its GPUs. A free one counts only if all are."""
        having = [offer for offer in self if offer.gres[pool] or offer.hours.get(pool)]
        having = [offer for offer in having if not offer.is_free_on_purpose] or having
        return max(having, key=lambda offer: (offer.hours.get(pool, 0), offer.gres[pool]), default=None)

    def rate_in(self, offer: Offer | None, gpu_type: str) -> float | None:
        if not offer or offer.source == "unknown":
            return None
        return gpu_weight(offer.weights, gpu_type, self.mode) / self.unit

    def reweighted(self, offer: Offer, rates: Mapping[str, float]) -> Weights:
        """The partition's weights at new GPU rates. Other resources' weights, and any discount on a GPU, are kept."""
        whole, unit = {}, self.unit
        for gpu_type in offer.gres:
            own, usual = (self.rate_in(found, gpu_type) for found in (offer, self.main(gpu_type)))
            if gpu_type in rates and own is not None and usual and (own or offer.is_free_on_purpose):
                whole[gpu_type] = rates[gpu_type] * unit * own / usual
            elif gpu_type in rates:
                whole[gpu_type] = rates[gpu_type] * unit
        gpus = {kind: rate * unit for kind, rate in rates.items()} | whole
        sliced = {kind: _parent(kind, gpus, whole) * share_of(kind) for kind in offer.gres if is_mig(kind) and gpus}
        return _with_gpu_weights(offer, whole | sliced, self.mode) if whole or sliced else offer.weights


def offers_of(cluster: Cluster, site: Site, runs: pl.DataFrame | None, mode: Mode) -> Offers:
    """Each partition's `Offer`. If the cluster names none, each in the log gets all nodes if it ran GPU jobs."""
    nodes = cluster.nodes or (Node("", gres={UNTYPED: cluster.pool["gpus"]} if cluster.pool.get("gpus") else {}),)
    used = set[str]() if runs is None else set(runs["partition"].unique())
    offers = []
    for name in sorted(cluster.partitions or used or [OTHERS]):
        here = tuple(node for node in nodes if name in node.partitions or not cluster.partitions)
        ran = runs.drop(_NOT_PRICED).filter(partition=name) if runs is not None and name in used else None
        if not cluster.partitions and ran is not None and not ran.select((bills.amount(GPU) > 0).any()).item():
            here = ()
        hours = dict(ran.group_by("side").agg((c("hours") * c("size")).sum()).rows()) if ran is not None else {}
        offer = Offer(name, here, (), "unknown", hours)
        if name in site.partitions and (weights := site.partitions[name].billing_weights) is not None:
            offer = replace(offer, weights=weights, source="configured")
            if ran is not None and not _is_billed_by(ran, offer, mode):
                offer = replace(offer, were_other=True, earlier=_recorded_weights(ran, offer))
        elif ran is not None and (weights := _recorded_weights(ran, offer)) is not None:
            offer = replace(offer, weights=weights, source="recorded")
        offers.append(offer)
    return Offers(offers, mode)


def _with_gpu_weights(offer: Offer, new: dict[str, float], mode: Mode) -> Weights:
    """The partition's weights, rewritten so that a GPU of each type in `new` costs the given amount."""
    new = new | {kind: gpu_weight(offer.weights, kind, mode) for kind in offer.gres.keys() - new.keys()}
    # A sole type needs no weight of its own, nor a place in AccountingStorageTRES. Untyped GPUs set the base weight.
    base = next(iter(new.values())) if len(new) == 1 else new.get(UNTYPED, 0)
    added = [Weight("GRES/gpu", rounded(base, 4))] if base or not any(new.values()) else []
    for kind in sorted(new.keys() - {UNTYPED}) if len(new) > 1 else ():
        extra = new[kind] - base * (mode != "max_tres")
        added += [Weight(f"GRES/gpu:{kind}", rounded(extra, 4))] if extra > 0 else []
    if shards := offer.shards_per_gpu:
        shared = (node for node in offer.nodes if node.shards and node.gpus)
        dearest = max(new.get(kind, 0) * node.gpus / node.shards for node in shared for kind in node.gres)
        added.append(Weight("GRES/shard", rounded(dearest, 4)))
    kept = (w for w in offer.weights or DEFAULT if w.tres.partition(":")[0] not in (GPU, SHARD if shards else GPU))
    return (*kept, *added)


def _parent(profile: str, gpus: Mapping[str, float], nearby: Mapping[str, float]) -> float:
    """The weight of the GPU model that a MIG profile names, or else of the dearest."""
    named = [weight for kind, weight in gpus.items() if model_of(kind) and model_of(kind) == model_of(profile)]
    return max(named or (nearby or gpus).values())


def _is_billed_by(runs: pl.DataFrame, offer: Offer, mode: Mode) -> bool:
    """Whether the weights reproduce the billing that Slurm recorded, where it recorded any."""
    tariff = {offer.name: offer.weights}
    differs = bills.billable(tariff, mode).floor() != RECORDED_BILLING
    share = bills.with_amounts(runs, [tariff]).select(c("hours").filter(differs).sum() / c("hours").sum()).item()
    return not share > _NOTABLE


def _recorded_weights(runs: pl.DataFrame, offer: Offer) -> Weights | None:
    """Fit the simplest summed weights that reproduce the recorded billing. None if the jobs cannot tell them."""
    if not has(runs, "alloc_tres"):
        return None
    kinds = [f"GRES/gpu:{kind}" for kind in offer.gres if kind] if len(offer.gres) > 1 else ["GRES/gpu"]
    names = ["CPU", *kinds, "Mem", "GRES/shard"]
    shapes = runs.tail(20 * _MOST_SHAPES).unique("alloc_tres", maintain_order=True).tail(_MOST_SHAPES)
    shapes = shapes.select(
        *(bills.amount(name.lower()).alias(name) for name in names), billing=RECORDED_BILLING
    ).drop_nulls()
    billing, names = shapes["billing"].to_numpy(), [name for name in names if shapes[name].sum()]
    if "CPU" in names and shapes["CPU"].equals(shapes["billing"], check_dtypes=False):
        return ()
    for chosen in ([name for name in names if name != "Mem"], names):
        amounts = shapes.select(c(name) / (1024 if name == "Mem" else 1) for name in chosen).to_numpy()
        if not chosen or len(billing) < 3 * len(chosen) or np.linalg.matrix_rank(amounts) < len(chosen):
            continue
        # Truncation removes half a unit on average, or nothing if all terms are whole.
        for lost, figures in product((0, 0.5), (2, 3, 4)):
            fitted = np.linalg.lstsq(amounts, billing + lost)[0].clip(min=0)
            numbers = [rounded(round(number, 4), figures) for number in fitted]
            if np.mean(np.floor(amounts @ numbers + 1e-9) == billing) >= 0.99:
                found = zip(chosen, numbers, strict=True)
                return tuple(Weight(name, number, "G" * (name == "Mem")) for name, number in found if number)
    return None
