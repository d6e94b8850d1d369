"""What is known of each type of GPU: from the cluster, the measurements, the options and the maker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fallow.analysis.cluster.pools import PoolUse
from fallow.capacity.options import CapacityOptions
from fallow.model.by_type import of_type
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.gpu_models import is_faster, memory_mib_of, speed_of, watts_of
from fallow.model.units import listed
from fallow.replay.changes.add_gpus import usual_node

c = pl.col


@dataclass(frozen=True)
class GpuType:
    """A new type has no `gpus` yet, and a `speedup` over the type that it is `like`. A retired one has a `successor`.

    `measured_pct` is the share of its jobs' hours whose memory was measured.
    """

    name: str
    gpus: int
    node_gpus: int
    use: PoolUse | None
    memory_mib: float | None
    price: float | None
    watts: float | None
    measured_pct: float = 0
    like: str | None = None
    speedup: float | None = None
    successor: str | None = None

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.node_gpus)


def gpu_types(
    jobs: pl.DataFrame, cluster: Cluster, pools: Sequence[PoolUse], options: CapacityOptions
) -> dict[str, GpuType]:
    """Today's types, most GPUs first, and then the new ones. Types that come only as MIG slices are left out."""
    types = {}
    for pool in pools:
        whole = sum(node.gres.get(pool.name, 0) for node in cluster.nodes)
        if whole or not cluster.nodes:
            node_gpus = usual_node(cluster.nodes, pool.name).gres[pool.name] if whole else 1
            own, hours = jobs.filter(gpu_pool=pool.name), c("gpus") * c("run_s")
            measured = (100 * hours.filter(c("gpu_peak_mib").is_not_null()).sum() / hours.sum()).fill_nan(0)
            seen_mib, measured_pct = own.select(c("gpu_total_mib").filter(c("gpus") > 0).min(), measured).row(0)
            facts = _facts(pool.name, options, seen_mib)
            types[pool.name] = GpuType(pool.name, whole or pool.capacity, node_gpus, pool, *facts, measured_pct)
    if 2 * cluster.whole_gpus < (cluster.total("gpus") or 0):
        raise InputError("most of the GPUs are cut into MIG slices, and only purchases for whole GPUs can be planned.")
    if not types:
        raise InputError("the cluster has no whole GPUs that were up. If it has some, describe them with --cluster.")
    today = dict(types)
    for new in options.new_types:
        if new.name in types:
            raise InputError(f"--new-type: there is a type {new.name!r} already. Give the new one another name.")
        most_crowded = max(today.values(), key=lambda kind: (kind.use and kind.use.mean_wait_s) or 0)
        like = today[_known(new.like, today, "--new-type")] if new.like else most_crowded
        facts = _facts(new.name, options, None)
        types[new.name] = GpuType(new.name, 0, new.node_gpus or like.node_gpus, None, *facts, 0, like.name, new.speedup)
    for name, flag in options.named_types.items():
        _known(name, types, flag)
    return _with_successors(types, today, options)


def slowdown(source: GpuType, target: GpuType, types: Mapping[str, GpuType], options: CapacityOptions) -> float | None:
    """How many times as long the source's jobs take on the target: as stated, or by specification, or None.

    Only a new type's own speed-up makes it less than 1.
    """
    if stated := of_type(options.slowdowns, target.name):
        return stated
    if target.like is not None and target.speedup:
        to_like = 1 if target.like == source.name else slowdown(source, types[target.like], types, options)
        return to_like and to_like / target.speedup
    own, theirs = speed_of(source.name), speed_of(target.name)
    return round(max(1, own / theirs), 1) if own and theirs else None


def _facts(
    name: str, options: CapacityOptions, seen_mib: float | None
) -> tuple[float | None, float | None, float | None]:
    """The memory, price and power of one GPU."""
    mib, price, watts = (
        values.get(name or "gpu") or of_type(values, name)
        for values in (options.gpu_memory_mib, options.gpu_costs, options.gpu_watts)
    )
    return mib or seen_mib or memory_mib_of(name), price, watts or watts_of(name)


def _with_successors(
    types: dict[str, GpuType], today: Mapping[str, GpuType], options: CapacityOptions
) -> dict[str, GpuType]:
    """A type's successor is as named, or else the fastest that stays, or else a new type."""
    retired = {_known(name, today, "--retire"): successor for name, successor in options.retire.items()}
    staying = [name for name in types if name not in retired]
    for name, successor in retired.items():
        successors = [own for own in staying if own in today] or [own for own in staying if types[own].like == name]
        if not successors or successor in retired:
            raise InputError(f"--retire: no type is left to take the jobs of {name or 'the GPUs'}. Give --new-type.")
        fastest = max(successors, key=lambda own: sum(is_faster(own, other) for other in successors))
        successor = _known(successor, staying, "--retire") if successor else fastest
        if not slowdown(types[name], types[successor], types, options):
            raise InputError(
                f"--retire: how fast the {successor} runs {name or 'these'} jobs is unknown. Give --slowdown "
                f"{successor}=N, with 1 if it is no slower."
            )
        types[name] = replace(types[name], successor=successor)
    return types


def _known(name: str, types: Collection[str], flag: str) -> str:
    """The type's own name. GPUs without a type are called gpu."""
    if (found := next((own for own in types if name == (own or "gpu")), None)) is None:
        known = listed([own or "gpu" for own in types])
        raise InputError(f"{flag}: there is no GPU of the type {name!r}. The types are {known}.")
    return found
