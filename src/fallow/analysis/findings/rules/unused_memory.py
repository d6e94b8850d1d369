"""The job asked for much more memory than it used."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.analysis.findings.host import ASSUMED_MIB_A_CORE, unused_memory_hours
from fallow.config import Thresholds
from fallow.model.units import format_mib


class UnusedMemory(Rule):
    name, order = "unused_memory", 185
    title = "Unused memory"
    remedy = (
        "Ask for less, with room for larger inputs. Memory that a job holds keeps other jobs off the node's free cores."
    )
    silenced_by = ("starved",)
    counts_cores = True

    node_memory_mib: int
    mem_mib: int
    nodes: int | None
    mib_a_core: float | None

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return unused_memory_hours(c("sure_cores"), c("node_memory_mib"), c("mib_a_core").fill_null(ASSUMED_MIB_A_CORE))

    def evidence(self) -> str:
        nodes = self.nodes or 1
        used = f"It used at most {format_mib(self.node_memory_mib)} of {format_mib(self.mem_mib / nodes)}"
        share = format_mib(self.mib_a_core or ASSUMED_MIB_A_CORE)
        has = "The nodes have" if self.mib_a_core else "The nodes are assumed to have"
        return f"{used}{' on a node' * (nodes > 1)}. {has} {share} for each CPU."
