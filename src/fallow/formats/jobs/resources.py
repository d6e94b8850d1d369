"""What each job held, from whichever of a table's fields say so."""

import re
from collections.abc import Callable

import polars as pl

from fallow.formats.jobs.fields import Dialect
from fallow.formats.text.values import LARGEST, Cells
from fallow.model.cluster import MIG_PROFILE
from fallow.model.units import parse_mib
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import Resources, gres_as_tres, parse_tres

_RESOURCES = pl.Struct({name: pl.String() if name == "gpu_type" else pl.Int64() for name in Resources._fields})
_REQUESTED_MEMORY = pl.Struct({"mib": pl.Int64(), "per": pl.String()})
# With USER and MCS, other jobs may still share the nodes.
_HOLDS_WHOLE_NODES = dict.fromkeys(("node", "topo", "true", "yes", "1"), True)
_HOLDS_WHOLE_NODES |= dict.fromkeys(("user", "mcs", "false", "no", "0"), False)


def read_resources(cells: Cells, dialect: Dialect) -> pl.DataFrame:
    """Each job's resources: its allocation if it has one, else its request."""
    given = cells.table.select(
        alloc=_tres(cells, "alloc_tres", parse_tres),
        req=_tres(cells, "req_tres", parse_tres),
        alloc_gres=_tres(cells, "alloc_gres", lambda text: parse_tres(gres_as_tres(text))),
        req_gres=_tres(cells, "req_gres", lambda text: parse_tres(gres_as_tres(text))),
        req_mem=cells.convert("req_mem", _requested_memory, _REQUESTED_MEMORY, "a size"),
        mem_mib=cells.mebibytes("mem_mib").fill_null(cells.mebibytes("mem_gib", 1024)),
        gpu_type=cells.convert("gpu_type", str.lower, pl.String(), "text"),
        constraints=cells.text("constraints"),
        exclusive=cells.text("exclusive").str.to_lowercase().replace_strict(_HOLDS_WHOLE_NODES, default=None),
        **{name: cells.counts(name) for name in ("nodes", "req_nodes", "cpus", "req_cpus", "gpus", "gpus_per_node")},
    )
    alloc, req, alloc_gres, req_gres = (pl.col(name).struct for name in ("alloc", "req", "alloc_gres", "req_gres"))

    def first_positive(*choices: pl.Expr) -> pl.Expr:
        return pl.coalesce(pl.when(choice > 0).then(choice) for choice in choices)

    nodes = first_positive(alloc["nodes"], pl.col("nodes"), req["nodes"], pl.col("req_nodes"))
    cpus = first_positive(alloc["cpus"], pl.col("cpus"), req["cpus"], pl.col("req_cpus"))
    given = given.with_columns(nodes=nodes, cpus=cpus)
    if "node_list" in cells and given["nodes"].null_count() == given.height:
        hosts = cells.convert("node_list", lambda text: len(expand_hosts(text)), pl.Int64(), "a host list")
        given = given.with_columns(nodes=hosts)

    def devices(name: str) -> pl.Expr:
        # Old versions keep GPUs out of the TRES, and ReqGRES is for each node.
        tres = pl.coalesce(alloc[name], req[name])
        gres = pl.coalesce(alloc_gres[name], req_gres[name] * pl.col("nodes").fill_null(1))
        unstated = 0 if "alloc_gres" in cells or "req_gres" in cells else None
        return pl.coalesce(first_positive(tres, gres), tres, gres, unstated)

    req_mem = pl.col("req_mem").struct
    copies = pl.when(req_mem["per"] == "c").then("cpus").when(req_mem["per"] == "n").then("nodes").otherwise(1)
    gpu_type = pl.coalesce("gpu_type", alloc["gpu_type"], alloc_gres["gpu_type"], req["gpu_type"], req_gres["gpu_type"])
    listed = pl.coalesce("gpus", pl.col("gpus_per_node") * pl.col("nodes").fill_null(1))
    listed_mig = pl.col("gpu_type").str.contains(MIG_PROFILE).fill_null(False)
    # A job that requested no GPU type could have run on any, unless a constraint may have chosen the type.
    free_choice = req["gpus"].is_not_null() & pl.col("constraints").is_null() & (devices("mig_slices") == 0)
    required = pl.when(free_choice).then(pl.coalesce(req["gpu_type"], req_gres["gpu_type"])).otherwise(gpu_type)
    resources = given.lazy().select(
        "nodes",
        "cpus",
        mem_mib=first_positive(alloc["mem_mib"], pl.col("mem_mib"), req["mem_mib"], req_mem["mib"] * copies),
        gpus=pl.coalesce(pl.when(listed_mig & listed.is_not_null()).then(0).otherwise(listed), devices("gpus")),
        gpu_type=gpu_type,
        required_gpu_type=pl.when(~required.str.contains(",", literal=True)).then(required),
        mig_slices=pl.coalesce(devices("mig_slices"), pl.when(listed_mig).then(listed)),
        shards=devices("shards"),
        whole_nodes=pl.col("nodes") >= dialect.whole_nodes_from if dialect.whole_nodes_from else "exclusive",
    )
    return resources.collect()


def _tres(cells: Cells, name: str, parse: Callable[[str], Resources]) -> pl.Series:
    def checked(text: str) -> dict[str, object] | None:
        # Numbered resources mean something only in an export of Slurm's database, where they have been named by now.
        if re.match(r"[0-9]+=", text):
            return None
        resources = parse(text)
        if max(resources.nodes or 0, resources.cpus or 0, resources.gpus, (resources.mem_mib or 0) >> 10) >= LARGEST:
            raise ValueError(text)
        return resources._asdict()

    return cells.convert(name, checked, _RESOURCES, "a list of resources")


def _requested_memory(text: str) -> dict[str, object]:
    """`4Gc` is for each CPU and `64Gn` for each node. From 21.08 there is no suffix, and the amount is the job's."""
    amount, per = re.sub("[cn?]$", "", text.lower()), text[-1].lower()
    return {"mib": mib if (mib := parse_mib(amount)) < LARGEST else None, "per": per}
