"""The partitions and QOS in which Slurm would run a job with shards in place of its GPU."""

import re

import polars as pl

from fallow.replay.scenario import Scenario
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.columns import PARTITION, QOS
from fallow.slurm.site import Site


def qos_needing_gpus(site: Site) -> set[str]:
    """The QOS with a minimum on GPUs or billing. Shards count as no GPU and bill less, so Slurm would bar the job."""
    minimums = {name: qos.listed.get("mintres", "") for name, qos in site.qos.items() if site.enforces_limits}
    return {name for name, least in minimums.items() if re.search(r"(?i)(^|,)(gres/gpu[:=]|billing=)", least)}


def implied_qos(site: Site) -> set[str]:
    """The QOS that a job can get if it names none and its association has no default: its only one, else "normal"."""
    if not site.associations or not all({"qos", "defqos"} <= found.listed.keys() for found in site.associations):
        return {"normal", *site.qos}
    allowed = {found.listed["qos"].lower() for found in site.associations if not found.listed["defqos"]}
    return {"normal" if "," in names or not names else names for names in allowed}


def partitions_without_shards(scenario: Scenario) -> set[str]:
    """The partitions that need a GPU by their QOS, give out whole nodes, or have a node that mixes GPU types."""
    needing = qos_needing_gpus(scenario.site)
    mixed = {name for node in scenario.cluster.nodes if node.gpus and len(node.gres) > 1 for name in node.partitions}
    return mixed | {
        name
        for name, partition in scenario.site.partitions.items()
        if partition.qos in needing
        or "exclusive" in (partition.lines.get(key, "").lower() for key in ("oversubscribe", "shared"))
        or partition.lines.get("exclusive", "").lower() in ("node", "topo")
    }


def may_share(scenario: Scenario, plan: SharingPlan) -> pl.Expr:
    """Whether a job's partition and QOS let it share. A MIG slice is a GPU to Slurm, so it is always allowed."""
    if plan.profile:
        return pl.lit(True)
    barred, implied = qos_needing_gpus(scenario.site), implied_qos(scenario.site)
    # The submit module cannot tell which implied QOS a job will get, and the log does not say who named theirs.
    barred |= implied if barred & implied else set()
    return ~(
        PARTITION.is_in(sorted(partitions_without_shards(scenario))).fill_null(False)
        | QOS.is_in(sorted(barred)).fill_null(bool(barred))
    )
