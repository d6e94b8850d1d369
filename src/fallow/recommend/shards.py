"""Shards as Slurm takes them: lines for gres.conf and slurm.conf, and the submit module's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fallow.model.cluster import Node
from fallow.replay.sharing.plan import MEMORY_MARGIN, MOST_SHARDS, SHARDS_A_CARD, SharingPlan
from fallow.replay.slurm.world import World
from fallow.slurm.hostlist import fold_hosts


@dataclass(frozen=True)
class NodeGres:
    nodes: str
    gres: str


@dataclass(frozen=True)
class ShardLines:
    """`gres_lines` are added to gres.conf. `node_gres` is added to the `Gres=` of each list of nodes, and each of
    `lines` replaces the line with its key in slurm.conf. With `names_nodes`, the site must put in its nodes' names.
    """

    gres_lines: tuple[str, ...]
    node_gres: tuple[NodeGres, ...]
    lines: tuple[str, ...]
    undo_lines: tuple[str, ...]
    names_nodes: bool


def shard_lines(plan: SharingPlan, world: World, kept: tuple[str, ...]) -> ShardLines:
    groups: dict[tuple[str, int], list[Node]] = {}
    for node in [] if world.pooled else plan.nodes(world.cluster, kept):
        groups.setdefault(next(iter(node.gres.items())), []).append(node)
    named = not world.pooled and world.cluster.has_real_names
    gres_lines, node_gres = [], []
    for nth, ((gpu_type, gpus), nodes) in enumerate(groups.items(), 1):
        names = fold_hosts(node.name for node in nodes) if named else f"YOUR_{len(nodes)}_NODES_OF_KIND_{nth}"
        typed, count = f"{gpu_type}:" if gpu_type else "", gpus * SHARDS_A_CARD
        gres_lines.append(f"NodeName={names} Name=shard Count={count}")
        node_gres.append(NodeGres(names, f"shard:{typed}{count}"))
    if world.pooled:
        each = f"{SHARDS_A_CARD}_TIMES_ITS_GPUS"
        gres_lines.append(f"NodeName=YOUR_NODES Name=shard Count={each}")
        node_gres.append(NodeGres("YOUR_NODES", f"shard:{each}"))
    wanted = {"GresTypes": ("gpu", "shard"), "AccountingStorageTRES": ("gres/gpu", "gres/shard")}
    lines, undo_lines = [], []
    for key, items in (wanted | {"JobSubmitPlugins": ("lua",)}).items():
        old = world.site.lines.get(key.lower(), "")
        if not (old or world.site.is_complete):
            # A line that dropped the site's other items could keep slurmctld from starting.
            lines.append(f"# Make sure that {key} lists {' and '.join(items)}, beside what it has today.")
        elif (new := _with_items(old, items)) != old:
            lines.append(f"{key}={new}")
            undo_lines.append(f"{key}={old}" if old else f"# {key} was not set")
    return ShardLines(tuple(gres_lines), tuple(node_gres), tuple(lines), tuple(undo_lines), not named)


def module_settings(
    plan: SharingPlan, world: World, card_mib: int, kept: tuple[str, ...]
) -> Mapping[str, tuple[object, str]]:
    values: dict[str, tuple[object, str]] = {
        "share": ("log", 'or "asked", or "all": see SHARING.md'),
        "shards": (SHARDS_A_CARD, "on each card"),
        "most_shards": (MOST_SHARDS, "a job that needs more gets a whole card"),
        "card_mib": (card_mib, "the memory of the smallest card"),
        "memory_margin": (MEMORY_MARGIN, "times the most that earlier runs used"),
    }
    nodes = plan.nodes(world.cluster, kept)
    if types := sorted({gpu_type for node in nodes for gpu_type in node.gres if gpu_type}):
        values["shard_types"] = ",".join(types), "the types of GPU that have shards"
    if partitions := sorted({partition for node in nodes for partition in node.partitions}):
        values["shard_partitions"] = ",".join(partitions), "the partitions that have shards"
    return values


def _with_items(listed: str, items: Iterable[str]) -> str:
    have = [item.strip() for item in listed.split(",") if item.strip()]
    missing = [item for item in items if not {item, f"job_submit/{item}"} & {old.lower() for old in have}]
    return ",".join([*have, *missing]) if missing else listed
