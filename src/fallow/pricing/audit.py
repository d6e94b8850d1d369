"""What is wrong with a partition's weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import polars as pl

from fallow.analysis.findings.facts import BATCH_JOBS
from fallow.analysis.findings.stranding import with_stranding
from fallow.config import Thresholds
from fallow.model.cluster import Cluster
from fallow.model.units import counted
from fallow.pricing import bills
from fallow.pricing.tariffs import Offer, Offers
from fallow.slurm.billing import GPU, SHARD, Mode, billable, gpu_weight, values_of

Rule = Literal["free_gpus", "free_shards", "doubled_weight", "memory_suffix", "truncation", "blocked_gpus"]
_NOTABLE_LOSS = 0.02
c = pl.col


@dataclass(frozen=True)
class Flaw:
    """A flaw in a partition's weights. The only names from the log that `text` holds are GPU types."""

    rule: Rule
    partition: str
    text: str


def audit_offers(offers: Offers, runs: pl.DataFrame | None, cluster: Cluster, limits: Thresholds) -> Iterator[Flaw]:
    """The flaws of the partitions whose weights are known. `runs` come from `with_amounts`."""
    known = [offer for offer in offers if offer.source != "unknown"]
    tariff = {offer.name: offer.weights for offer in known}
    if runs is not None:
        runs = runs.with_columns(exact=bills.billable(tariff, offers.mode))
    for offer in known:
        yield from _weights(offer, offers.mode)
        yield from _blocking(offer, offers.mode, runs, cluster, limits)
    if runs is not None:
        yield from _truncation(runs.select("partition", "exact", "hours").filter(c("partition").is_in(list(tariff))))


def _weights(offer: Offer, mode: Mode) -> Iterator[Flaw]:
    values, name = values_of(offer.weights), offer.name
    if offer.is_free_on_purpose:
        return
    if free := [kind or "GPU" for kind in offer.gres if not gpu_weight(offer.weights, kind, mode)]:
        yield Flaw(
            "free_gpus", name, f"No weight covers {', '.join(free)}, so its jobs pay only for what else they hold."
        )
    if offer.shards_per_gpu and not any(value for tres, value in values.items() if tres.startswith(SHARD)):
        yield Flaw("free_shards", name, "Shards have no weight, so a job can take a whole GPU as shards for nothing.")
    for tres, value in values.items():
        if tres.startswith(f"{GPU}:") and value and values.get(GPU) and mode != "max_tres":
            text = f"{tres} and {GPU} add up: such a GPU costs {value + values[GPU]:g}, not {value:g}."
            yield Flaw("doubled_weight", name, text)
    for weight in offer.weights:
        if weight.tres == "mem" and not weight.suffix and 1024 * weight.value > 10 * (values.get("cpu") or 1):
            text = (
                f"{weight} is for each MiB, so a GiB costs {1024 * weight.value:g}. Write {weight}G if a GiB was meant."
            )
            yield Flaw("memory_suffix", name, text)


def _truncation(runs: pl.DataFrame) -> Iterator[Flaw]:
    """Flag partitions where rounding down loses much. `exact` is each run's billing before Slurm drops the fraction."""
    lost_share = ((c("exact") % 1) * c("hours")).sum() / (c("exact") * c("hours")).sum()
    sums = runs.filter(c("exact") > 0).group_by("partition").agg(lost=lost_share, free=(c("exact") < 1).sum())
    for name, lost, free in sums.fill_nan(0).sort("partition").rows():
        if lost >= _NOTABLE_LOSS or free:
            text = (
                f"Slurm drops fractions, which loses {lost:.1%} of the bill"
                + f" and makes {counted(free, 'job')} free" * bool(free)
            )
            yield Flaw("truncation", name, f"{text}. Scale all weights and budgets up alike, as by 100.")


def _blocking(
    offer: Offer, mode: Mode, runs: pl.DataFrame | None, cluster: Cluster, limits: Thresholds
) -> Iterator[Flaw]:
    """Flag weights that let a job block a node's GPUs cheaply, by taking its CPUs or memory. `runs` need `exact`."""
    node = max(offer.nodes, key=lambda node: node.gpus, default=None)
    if not (node and node.gpus and node.cpus):
        return
    each = sum(count * gpu_weight(offer.weights, kind, mode) for kind, count in node.gres.items()) / node.gpus
    ways = {"CPUs": {"cpu": node.cpus}} | ({"memory": {"cpu": 1, "mem": node.mem_mib}} if node.mem_mib else {})
    paid, what = min((billable({"node": 1, **held}, offer.weights, mode), what) for what, held in ways.items())
    if paid >= each * node.gpus / 2:
        return
    text = f"A job that takes all of a node's {what} pays {paid:g}, and blocks GPUs worth {each * node.gpus:g}."
    if runs is not None and runs.height:
        is_underpaid = (c("cramped_gpus") > 0) & (c("exact") < (c("gpus") + c("cramped_gpus") / 2) * each)
        batches = (
            batch.filter(partition=offer.name) for batch in runs.with_row_index("record").iter_slices(BATCH_JOBS)
        )
        judged = (with_stranding(batch, batch.clear(), cluster, limits).filter(is_underpaid) for batch in batches)
        underpaid = pl.concat(found.select("cramped_gpus", "hours") for found in judged)
        if underpaid.is_empty():
            return
        hours = underpaid.select((c("cramped_gpus") * c("hours")).sum()).item()
        text += f" In this way {counted(underpaid.height, 'job')} blocked up to {hours:,.0f} unpaid GPU-hours."
    yield Flaw("blocked_gpus", offer.name, f"{text} Weigh CPUs and memory by their share of the node, with MAX_TRES.")
