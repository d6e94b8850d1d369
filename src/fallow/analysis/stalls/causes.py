"""The causes of stalls, each with what shows it, its remedy and its lines for the job's header."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fallow.analysis.job.sbatch_advice import Directive
from fallow.analysis.stalls.tally import Place, Seen
from fallow.model.units import counted

# One run does not show that the work scales further than this.
_MOST_GROWTH = 4
_WRITING_MIB_S = 1


@dataclass(frozen=True)
class Case:
    """One cause in one run. `share` is its part of the working time."""

    place: Place
    seen: Seen
    share: float
    nodes: int
    node_cpus: int

    @property
    def cpus(self) -> int:
        return max(1, round(self.seen.mean("cpus")))

    def grown(self, amount: float) -> int:
        """What it takes to do the same work in the time that is left without the stalls."""
        return math.ceil(amount / max(1 - self.share, 1 / _MOST_GROWTH))

    def within_node(self, cpus: int) -> int:
        return max(self.cpus, min(cpus, self.node_cpus))


@dataclass(frozen=True)
class Advice:
    evidence: str
    remedy: str
    header: tuple[Directive, ...]


def _cpus(case: Case, wanted: int, reason: str) -> Directive:
    return Directive("cpus-per-task", str(wanted), str(case.cpus) if wanted != case.cpus else None, reason)


def _few_cpus(case: Case) -> Advice:
    mean = case.seen.mean
    queued_pct = 100 * mean("queued") / (mean("queued") + mean("thread_cores") or 1)
    evidence = f"Meanwhile {mean('demand'):.1f} threads wanted to run, on {counted(case.cpus, 'CPU')}"
    evidence += f", and those waited for a core for {queued_pct:.0f}% of the time." if queued_pct >= 10 else "."
    wanted = case.within_node(case.grown(min(case.cpus, mean("demand"))) + 1)
    cheaper = "make that code cheaper, do its work beforehand, or move it to the GPU."
    if wanted == case.cpus:
        remedy = f"The node has no more CPUs for it, so {cheaper}"
        if mean("demand") < case.cpus / 2:
            remedy = "Other work, or a quota, takes its CPUs. Run it where it has them to itself."
        return Advice(evidence, remedy, (_cpus(case, wanted, "keep them all"),))
    remedy = f"Ask for about {wanted} CPUs, and start a worker for all but one of them. Or {cheaper}"
    return Advice(evidence, remedy, (_cpus(case, wanted, "an estimate, if the partition allows so many"),))


def _few_workers(case: Case) -> Advice:
    mean = case.seen.mean
    at_work = max(1, round(max(mean("at_once"), mean("process_cores"))))
    spare = max(0, case.cpus - round(mean("demand")))
    evidence = (
        f"Meanwhile {counted(at_work, 'thread')} did that work, and {spare} of {counted(case.cpus, 'CPU')} stood idle."
    )
    workers = max(at_work + 1, case.grown(at_work))
    how = "num_workers, for a DataLoader" if case.place.role in ("loader", "main") else "as processes, if it is Python"
    remedy = f"Spread that work over about {workers} workers ({how})."
    wanted = case.within_node(workers + 1)
    if wanted < workers:
        remedy = f"Spread that work over all {wanted} CPUs that the node has ({how}), and make it cheaper."
    reason = "one for each worker, and one to drive the GPU" if wanted > case.cpus else "keep them, for more workers"
    return Advice(evidence, remedy, (_cpus(case, wanted, reason),))


def _serial(case: Case) -> Advice:
    evidence = f"Meanwhile one thread computed, of {counted(case.cpus, 'CPU')}."
    remedy = "More CPUs will not help. Make that code faster, move it to the GPU, or run it while the GPU works."
    if case.seen.mean("is_rank") >= 0.5:
        remedy += " An MPI rank that waits for another looks the same. To tell, use: fallow mpi profile"
    return Advice(evidence, remedy, (_cpus(case, case.cpus, "more would stand idle while one thread works"),))


def _storage(case: Case) -> Advice:
    rate = case.seen.mean("written_mib_s")
    if rate >= _WRITING_MIB_S or any(site.saves for site in case.seen.sites):
        evidence = f"Meanwhile it wrote files{f', at {rate:,.0f} MiB/s' * (rate >= _WRITING_MIB_S)}."
        remedy = "Write less often, or in the background, or to the node's own disk and copy from there."
        return Advice(evidence, remedy, (_cpus(case, case.cpus, "more will not make it write faster"),))
    remedy = (
        "Copy the data to the node's own disk first, pack small files into a few large ones, and read further ahead."
    )
    header = _cpus(case, case.cpus, "keep them, and the memory: what is spare of it caches files")
    return Advice("Meanwhile it waited for a disk or a file server.", remedy, (header,))


def _communication(case: Case) -> Advice:
    remedy = (
        "Overlap the exchange with the GPU's work, or make it rarer. If it waits for another rank, look at what "
        "holds that one up. If it fetches data, fetch ahead, or before the job."
    )
    near = Directive("switches", "1@00:10:00", reason="nodes on one switch, if they come free within 10 minutes")
    header = near if case.nodes > 1 else _cpus(case, case.cpus, "more will not shorten a wait for the network")
    return Advice("Meanwhile it waited for the network, for other ranks or for another program.", remedy, (header,))


def _worker_start(case: Case) -> Advice:
    remedy = "Keep the workers between epochs (persistent_workers=True, for a DataLoader), or import less in them."
    return Advice(
        "Meanwhile new workers were starting.",
        remedy,
        (_cpus(case, case.cpus, "more workers would take longer to start"),),
    )


def _sleep(case: Case) -> Advice:
    remedy = (
        "Take the sleep out, or wait for the event itself. If it must wait that long, do so in a job without a GPU."
    )
    return Advice("Meanwhile it slept on a timer.", remedy, (_cpus(case, case.cpus, "more will not shorten a sleep"),))


CAUSES: dict[str, tuple[str, Callable[[Case], Advice]]] = {
    "few_cpus": ("Too few CPUs", _few_cpus),
    "few_workers": ("Too few workers", _few_workers),
    "worker_start": ("Workers start again and again", _worker_start),
    "serial": ("One serial thread", _serial),
    "storage": ("Waits for storage", _storage),
    "communication": ("Waits for communication", _communication),
    "sleep": ("Sleeps", _sleep),
}
