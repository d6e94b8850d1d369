"""The job used few of its CPUs."""

import polars as pl

from fallow.analysis.findings.base import KEPT_WAITING, Rule, c
from fallow.analysis.findings.host import ASKED_CPUS, idle_core_hours
from fallow.config import Thresholds


class IdleCores(Rule):
    name, order = "idle_cores", 180
    title = "Idle cores"
    remedy = "Ask for fewer CPUs, or have the program use them: more threads, processes or tasks."
    # A job whose GPU waits may need just those CPUs, and one that never found its GPU has not shown its needs.
    silenced_by = (*KEPT_WAITING, "never_used")
    counts_cores = True

    sure_cores: float
    cpus: int
    asked_cpus: int | None

    @staticmethod
    def extra_facts() -> dict[str, pl.Expr]:
        return {"asked_cpus": ASKED_CPUS}

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return pl.when(c("run_s") >= limits.least_measured_s).then(idle_core_hours(c("sure_cores")))

    def evidence(self) -> str:
        used = f"It used {self.sure_cores:.{1 + (self.sure_cores < 1)}f} of its {self.cpus} CPUs on average."
        # Slurm also rounds up to whole cores, which at most doubles a request.
        if self.asked_cpus and 2 * self.asked_cpus < self.cpus:
            return f"{used} It asked for {self.asked_cpus}, and --exclusive or the partition's rules gave it the rest."
        return used
