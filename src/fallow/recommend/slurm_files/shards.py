"""Shards as Slurm takes them: lines for gres.conf and slurm.conf, and the submit module's settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from fallow.model.cluster import Node
from fallow.recommend.slurm_files.configuration import edited, with_items
from fallow.recommend.slurm_files.submit_module import Settings
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.eligible import implied_qos, partitions_without_shards, qos_needing_gpus
from fallow.replay.sharing.plan import MEMORY_MARGIN, MOST_SHARDS, SHARDS_PER_GPU, SharingPlan
from fallow.slurm.hostlist import fold_hosts
from fallow.slurm.site import Site

_WANTED = {
    "GresTypes": ("gpu", "shard"),
    "AccountingStorageTRES": ("gres/gpu", "gres/shard"),
    "JobSubmitPlugins": ("lua",),
}


@dataclass(frozen=True)
class NodeGres:
    nodes: str
    gres: str


@dataclass(frozen=True)
class ShardLines:
    """`gres_lines` are added to gres.conf. `node_gres` is added to the `Gres=` of each list of nodes, and each of
    `lines` replaces the setting with its key in slurm.conf.
    """

    gres_lines: tuple[str, ...]
    node_gres: tuple[NodeGres, ...]
    lines: tuple[str, ...]
    undo_lines: tuple[str, ...]


def shard_lines(plan: SharingPlan, scenario: Scenario, kept: tuple[str, ...]) -> ShardLines:
    """The lines for a plan that has no missing settings. The nodes in `kept` get no shards."""
    groups: dict[tuple[str, int], list[Node]] = {}
    for node in plan.nodes(scenario.cluster, kept):
        groups.setdefault(next(iter(node.gres.items())), []).append(node)
    gres_lines, node_gres = [], []
    for (gpu_type, gpus), nodes in groups.items():
        names = fold_hosts(node.name for node in nodes)
        typed, count = f"{gpu_type}:" if gpu_type else "", gpus * SHARDS_PER_GPU
        gres_lines.append(f"NodeName={names} Name=shard Count={count}")
        node_gres.append(NodeGres(names, f"shard:{typed}{count}"))
    values = {key: with_items(scenario.site, key, *items) for key, items in _WANTED.items()}
    return ShardLines(tuple(gres_lines), tuple(node_gres), *edited(scenario.site, values))


def module_settings(plan: SharingPlan, scenario: Scenario, gpu_mib: int, kept: tuple[str, ...]) -> Settings:
    site, nodes = scenario.site, plan.nodes(scenario.cluster, kept)
    names = {name for node in nodes for name in node.partitions if name in site.partitions}
    partitions = [_partition(name, nodes, site) for name in sorted(names - partitions_without_shards(scenario))]
    values: dict[str, tuple[object, str]] = {
        "share": ("log", 'or "asked", or "all": see SHARING.md'),
        "shards": (SHARDS_PER_GPU, "on each GPU"),
        "most_shards": (MOST_SHARDS, "a job that needs more gets a whole GPU"),
        "card_mib": (gpu_mib, "the memory of the smallest GPU"),
        "memory_margin": (MEMORY_MARGIN, "times the most that earlier runs used"),
        "shard_partitions": (partitions, "`cpus` and `mib` repeat DefCpuPerGPU and DefMemPerGPU: keep them in step"),
    }
    if site.enforces_limits:
        needing = qos_needing_gpus(site)
        values["shard_qos"] = ",".join(sorted(site.qos.keys() - needing)), "those with no minimum on GPUs"
        values["shares_without_qos"] = not needing & implied_qos(site), "a job that names none and has no default"
    return values


def _partition(name: str, nodes: list[Node], site: Site) -> dict[str, object]:
    """A partition's module settings. `mib` is False if a job must state its memory to get as much with shards."""
    own, shared = _job_defaults(site.partitions[name].lines), _job_defaults(site.lines)
    both, nodes = shared | own, [node for node in nodes if name in node.partitions]
    mib = both.get("defmempergpu")
    # Whether the partition's DefMemPerCPU goes before the cluster's DefMemPerGPU changed in Slurm 25.05.
    is_contested = "defmempergpu" not in own and not own.keys().isdisjoint(("defmempercpu", "defmempernode"))
    return {
        "name": name,
        "nodes": fold_hosts(node.name for node in nodes),
        "types": ",".join(sorted({gpu_type for node in nodes for gpu_type in node.gres if gpu_type})),
        "cpus": both.get("defcpupergpu"),
        "mib": False if mib and (is_contested or mib > both.get("maxmempernode", mib)) else mib,
        "most_mib_per_cpu": both.get("maxmempercpu"),
    }


def _job_defaults(lines: Mapping[str, str]) -> dict[str, int]:
    """The settings that are numbers above 0. scontrol shows those for each GPU together, as JobDefaults."""
    listed = (item.lower().partition("=") for item in lines.get("jobdefaults", "").split(","))
    values = {name: value for name, _, value in listed} | dict(lines)
    return {key: int(value) for key, value in values.items() if value.isdecimal() and int(value)}
