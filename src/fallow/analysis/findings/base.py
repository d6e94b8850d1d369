"""The base class of the rules, and the conditions and phrases that several of them share."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, TypedDict

import msgspec
import polars as pl

from fallow.config import Thresholds
from fallow.model.cluster import Cluster
from fallow.model.units import HOUR, format_period

# One row of `facts.run_facts`.
Facts = dict[str, Any]
Offer = Literal["cpu_nodes", "gpu_partitions", "shards", "mig"]
c = pl.col
# A job fits a GPU only with this margin, because a peak can fall between two readings.
FIT = 1.2
LINK_NAMES = {"pcie": "PCIe", "nvlink": "NVLink", "network": "the network"}
ACTIVITY_NAMES = {"sm": "SM activity", "busy": "busy time"}
# Sources that read a GPU only about twice a minute, with the words that say so in a sentence.
COARSE_SOURCES = {"jobstats": " in Jobstats' readings", "slurm": " in Slurm's readings"}

# `is_whole` says that every GPU of the run was measured well enough. Otherwise an unseen one may have done the work.
# A run that failed does not show what its work needs.
SHOWS_NEEDS = c("is_whole") & ~c("state").is_in(("FAILED", "OUT_OF_MEMORY", "NODE_FAIL")).fill_null(False)
HAS_WHOLE_GPUS = c("gpu_equivalents") == c("seen_gpus")
USES_ONE_GPU = SHOWS_NEEDS & HAS_WHOLE_GPUS & (c("seen_gpus") - c("unused_gpus") == 1)
# A GPU that is kept waiting looks lightly used, but its job needs more input and not less GPU.
KEPT_WAITING = ("starved", "communication_stall", "lagging_gpu")
USED_HOURS = c("measured_gpu_hours") - c("unused_hours")


class Rule(msgspec.Struct):
    """A kind of finding. Its fields are the facts that `evidence` quotes, each filled from the column of that name."""

    name: ClassVar[str]
    # Rules are listed by rising `order`, which also decides between findings with equal hours.
    order: ClassVar[int]
    title: ClassVar[str]
    remedy: ClassVar[str]
    # Further remedies, each for the sites that offer what it needs.
    remedies_with: ClassVar[Mapping[Offer, str]] = {}
    # Only waste puts a job on a list or in a mail.
    is_waste: ClassVar[bool] = True
    # Rules that name a cause, and whose finding makes this rule's advice wrong.
    silenced_by: ClassVar[tuple[str, ...]] = ()
    # What is at stake is counted in core-hours, and not in GPU-hours.
    counts_cores: ClassVar[bool] = False

    @classmethod
    def remedy_at(cls, offers: Collection[str]) -> str:
        return " ".join([cls.remedy, *(text for offer, text in cls.remedies_with.items() if offer in offers)])

    @staticmethod
    def extra_facts() -> dict[str, pl.Expr]:
        """Columns that this rule adds to the facts before it is tested."""
        return {}

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """The test, for all runs at once: the hours at stake, or null where the rule does not apply."""
        raise NotImplementedError

    def evidence(self) -> str:
        """What was seen in one run, in a sentence or two."""
        raise NotImplementedError


class Stall(TypedDict):
    """A stall that repeats every `period_s`."""

    series: str
    period_s: float
    stall_s: float
    stall_pct: float
    in_stall_pct: float
    between_stalls_pct: float
    transfer: str | None
    transfer_mib_s: float | None
    lagging_node: str | None
    lagging_gpu_index: int | None


def offers_of(cluster: Cluster | None) -> list[Offer]:
    """What the cluster is known to have, of the things that remedies name."""
    nodes = cluster.nodes if cluster else ()
    has: dict[Offer, object] = {
        "cpu_nodes": any(not node.gres for node in nodes),
        "gpu_partitions": len({name for node in nodes if node.gres for name in node.partitions}) > 1,
        "shards": any(node.shards for node in nodes),
        "mig": cluster and cluster.has_mig,
    }
    return [offer for offer, is_there in has.items() if is_there]


def if_positive(column: str) -> pl.Expr:
    return pl.when(c(column) > 0).then(column)


def idle_stretch_hours(seconds: str, limits: Thresholds) -> pl.Expr:
    """The GPU-hours of the idle stretch whose length is in the column `seconds`, if it is long enough to report."""
    least = pl.max_horizontal(limits.idle_edge_s, limits.idle_edge_pct / 100 * c("held_s"))
    return pl.when(c("is_whole"), c(seconds) >= least).then(c(seconds) * c("gpu_equivalents") / HOUR)


def describe_stall(stall: Stall) -> str:
    fall = f"from {stall['between_stalls_pct']:.0f}% to {stall['in_stall_pct']:.0f}%"
    every, pause = format_period(stall["period_s"]), format_period(stall["stall_s"])
    return f"Every {every}, {ACTIVITY_NAMES[stall['series']]} falls {fall} for {pause}"


def describe_memory(peak_pct: float) -> str:
    return f"it held at most {max(1, math.ceil(peak_pct))}% of the card's memory"
