"""A cluster's description: TOML, slurm.conf, or the output of `scontrol show nodes`."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec

from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.text.files import read_text
from fallow.model.cluster import UNTYPED, Cluster, Node
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_toml
from fallow.model.units import parse_mib
from fallow.slurm.hostlist import MAX_HOSTS, expand_hosts

_Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_HOSTS)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_HOSTS)]
_EXAMPLE = (
    'A cluster in TOML has a table for each kind of node: [[nodes]] count = 40, cpus = 64, memory = "512G", gpus = 8'
)


class _NodeKind(msgspec.Struct, forbid_unknown_fields=True):
    count: _Positive | None = None
    names: str | None = None
    cpus: _Positive | None = None
    memory: str | None = None
    gpus: _Count | dict[str, _Count] = 0
    gpu_type: str = UNTYPED
    shards: _Count = 0
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    weight: _Count = 1


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    nodes: Annotated[list[_NodeKind], msgspec.Meta(min_length=1)]


def describes_nodes(text: str) -> bool:
    return re.search(r"(?im)^\s*NodeName\s*=|^\s*\[\[nodes\]\]", text) is not None


def read_cluster(path: Path | str) -> Cluster:
    text = read_text(path)
    if re.search(r"(?im)^\s*(NodeName\s*=|Include\s)", text):
        nodes = parse_slurm_nodes(text, Path(path))
    elif re.search(r"(?im)^\s*PartitionName\s*=|^Configuration data as of", text):
        raise InputError(f"{path} lists no nodes. Save them with: scontrol show nodes > nodes.txt")
    else:
        nodes = _parse_toml(text, str(path))
    if repeated := [name for name, count in Counter(node.name for node in nodes).items() if count > 1]:
        raise InputError(f"{path}: the node {repeated[0]} is described twice.")
    return Cluster("file", nodes)


def _parse_toml(text: str, source: str) -> tuple[Node, ...]:
    nodes: list[Node] = []
    try:
        for nth, kind in enumerate(msgspec.convert(decode_toml(text), _Description).nodes, 1):
            names = expand_hosts(kind.names) if kind.names else [f"kind{nth}-{n + 1}" for n in range(kind.count or 0)]
            if not names or kind.count not in (None, len(names)):
                raise ValueError(f"table {nth} needs either count or names, and they must agree")
            gres = kind.gpus if isinstance(kind.gpus, dict) else {kind.gpu_type: kind.gpus}
            gres = {gpu_type.lower(): count for gpu_type, count in gres.items() if count}
            memory = parse_mib(kind.memory) if kind.memory else None
            shared = kind.cpus, memory, gres, kind.shards, kind.partitions, kind.features, kind.weight
            nodes += [Node(name, *shared) for name in names]
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{source}: {error}. {_EXAMPLE}. slurm.conf and `scontrol show nodes` also serve.") from error
    return tuple(nodes)
