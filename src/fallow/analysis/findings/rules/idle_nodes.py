"""The job started nothing on some of its nodes."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.analysis.findings.host import idle_node_hours
from fallow.config import Thresholds


class IdleNodes(Rule):
    name, order = "idle_nodes", 178
    title = "Idle nodes"
    remedy = (
        "A job's script runs only on its first node. Start the program with srun or mpirun, or ask for fewer nodes. "
        "Slurm may not see work that is started through ssh."
    )
    counts_cores = True

    step_nodes: int
    nodes: int

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return pl.when(c("run_s") >= limits.least_measured_s).then(idle_node_hours(c("sure_cores")))

    def evidence(self) -> str:
        return f"Slurm saw work on {'at most ' * (self.step_nodes > 1)}{self.step_nodes} of its {self.nodes} nodes."
