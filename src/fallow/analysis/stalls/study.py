"""A watched run's stalls: where its program was, and the findings that name their causes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from fallow.analysis.findings.rules import Finding
from fallow.analysis.job.sbatch_advice import Directive
from fallow.analysis.stalls.causes import CAUSES, Advice, Case
from fallow.analysis.stalls.idleness import Idleness, Moment, Stretch, stretch_of
from fallow.analysis.stalls.phases import PhaseTimes
from fallow.analysis.stalls.places import PARTS, Waited, waited_for
from fallow.analysis.stalls.program import Program
from fallow.analysis.stalls.stacks import Site, short_name
from fallow.analysis.stalls.tally import Seen, Tally
from fallow.config import Thresholds
from fallow.formats.samples.takes import Take
from fallow.model.notices import Notice
from fallow.model.samples.recording import Recording
from fallow.model.units import HOUR, counted

Gpu = tuple[str, str]
_TEXT, _REAL = pl.String(), pl.Float64()
_PLACES = {
    **dict.fromkeys(("part", "cause"), _TEXT),
    **dict.fromkeys(("share_pct", "gpu_hours"), _REAL),
    **dict.fromkeys(("function", "file"), _TEXT),
    "line": pl.Int64(),
    **dict.fromkeys(("inside", "callers", "role", "program"), _TEXT),
    "processes": pl.Int64(),
    **dict.fromkeys(("in_stalls_pct", "between_stalls_pct"), _REAL),
}
_FEWEST_SAMPLES, _FEWEST_LISTED, _MOST_LISTED = 10, 3, 8
# A cause must account for this share of the idle time. From this share of the working time, causes overrule advice.
_LEAST_OF_IDLE, _OVERRULING = 0.1, 0.1
_NEARLY_ALL = 0.9
_MOST_TICKS, _FEWEST_TICKS = 30_000, 200
_NO_STACKS = {
    "not_allowed": "This machine does not let Fallow read the program's memory, so no function is named. "
    "Where only descendants may be traced, start it as: fallow watch -- COMMAND",
    "unknown_python": "Fallow reads the stacks of CPython 3.8 to 3.15 with a GIL, so no function of this one is named.",
    "not_python": "The program is not Python, so no function is named.",
}


@dataclass(frozen=True)
class Stalls:
    """docs/output.md describes the fields."""

    idle_pct: float | None
    unplaced_pct: float | None
    thread_samples: int
    no_stacks: str | None
    places: pl.DataFrame
    header: tuple[Directive, ...]


@dataclass(frozen=True)
class Explained:
    """`overrules` says that the causes cost enough to silence advice that takes the job as it is."""

    stalls: Stalls | None = None
    findings: tuple[Finding, ...] = ()
    overrules: bool = False
    notices: tuple[Notice, ...] = ()


@dataclass
class GpuSamples:
    """What the search needs of the recordings, kept as they pass on their way to the profile."""

    phases: PhaseTimes
    stretches: defaultdict[Gpu, list[Stretch]] = field(default_factory=lambda: defaultdict(list))
    clients: defaultdict[Gpu, set[int]] = field(default_factory=lambda: defaultdict(set))

    def passing(self, take: Take) -> Iterator[Recording]:
        for recording in take:
            for uuid, start, end in recording.spans.iter_rows():
                own = recording.samples.filter(pl.col("time").is_between(start, end), gpu_uuid=uuid)
                self.phases.add(own)
                self.stretches[recording.node or "", uuid] += filter(None, [stretch_of(own)])
            for uuid, pid in recording.clients.select("gpu_uuid", "pid").unique().iter_rows():
                self.clients[recording.node or "", uuid].add(pid)
            yield recording


def explain_stalls(takes: Sequence[Take], seen: GpuSamples, gpus: pl.DataFrame, limits: Thresholds) -> Explained:
    """The causes of the stalls of `gpus`, which are the run's own."""
    idleness = {
        gpu: Idleness(parts) for gpu in gpus.select("node", "gpu_uuid").rows() if (parts := seen.stretches[gpu])
    }
    worked = {gpu: found for gpu, found in idleness.items() if _working_s([found])}
    # Beside a GPU that works, one that never does has no stalls to explain.
    idleness = worked or idleness
    tally, counted_gpus, no_stacks, ticks = Tally(), set[Gpu](), Counter[str | None](), 0
    for take in takes:
        program, clock_ns = Program.of(take.of_program()), take.headers[0].clock_ns
        driven = _drivers(program, take.headers[0].node, seen, idleness, may_guess=len(takes) == 1)
        most = max(_FEWEST_TICKS, _MOST_TICKS // max(1, len(idleness)))
        tally.count(program, [(idleness[gpu], pids) for gpu, pids in driven.items()], clock_ns, most)
        counted_gpus |= driven.keys()
        no_stacks.update(program.members[pid].no_stacks for pids in driven.values() for pid in pids)
        ticks += len(program.ticks)
    if not counted_gpus:
        return Explained()
    own = [idleness[gpu] for gpu in counted_gpus]
    waits, working_s = waited_for(tally, own), _working_s(own)
    idle_s = {part: sum(gpu.seconds[moment] for gpu in own) for moment, part in PARTS.items() if moment != Moment.WORK}
    idle_s["work"] += sum(gpu.gaps_s for gpu in own)
    cases = _cases(
        waits, takes, working_s, max(limits.least_stall_pct / 100 * working_s, _LEAST_OF_IDLE * idle_s["work"])
    )
    findings = tuple(_finding(cause, case, waits, idle_s, working_s) for cause, case in cases.items())
    overrules = sum(case.share for case in cases.values()) >= _OVERRULING
    header = next(_by_task(CAUSES[cause][1](case), case, takes) for cause, case in cases.items()) if overrules else ()
    reason = no_stacks.most_common(1)[0][0]
    idle_pct = round(100 * idle_s["work"] / working_s, 1) if working_s else None
    unplaced_s = max(0, idle_s["work"] - sum(waited.idle_s for waited in waits if waited.part == "work"))
    unplaced_pct = round(100 * unplaced_s / working_s, 1) if working_s else None
    stalls = Stalls(idle_pct, unplaced_pct, ticks, reason, pl.concat([_table(waits, idle_s), _at_work(tally)]), header)
    return Explained(stalls, findings, overrules, (Notice("note", _NO_STACKS[reason]),) if reason else ())


def _working_s(gpus: Sequence[Idleness]) -> float:
    return sum(gpu.seconds[moment] for gpu in gpus for moment in (Moment.STALL, Moment.EDGE, Moment.WORK))


def _drivers(
    program: Program, node: str, seen: GpuSamples, idleness: dict[Gpu, Idleness], *, may_guess: bool
) -> dict[Gpu, set[int]]:
    """The task's processes that use each of its node's GPUs."""
    here = [gpu for gpu in idleness if gpu[0] == node and program.ticks]
    known = {gpu: pids for gpu in here if (pids := seen.clients[gpu] & program.members.keys())}
    # Among several tasks, one that is on no GPU may really have none.
    if known or not here or not may_guess:
        return known
    pids = program.likely_drivers()
    return dict.fromkeys(here, pids) if pids else {}


def _cases(waits: Sequence[Waited], takes: Sequence[Take], working_s: float, least_s: float) -> dict[str, Case]:
    """The causes that cost enough to be named, the costliest first."""
    nodes = len({take.headers[0].node for take in takes})
    node_cpus = (takes[0].began and takes[0].began.node_cpus) or 0
    cases = {}
    for cause in CAUSES:
        own, seen = [waited for waited in waits if waited.part == "work" and waited.cause == cause], Seen()
        for waited in own:
            seen.add(waited.seen)
        if seen.samples >= _FEWEST_SAMPLES and (idle_s := sum(waited.idle_s for waited in own)) >= least_s:
            cases[cause] = Case(own[0].place, seen, idle_s / working_s, nodes, node_cpus)
    return dict(sorted(cases.items(), key=lambda item: -item[1].share))


def _by_task(advice: Advice, case: Case, takes: Sequence[Take]) -> tuple[Directive, ...]:
    """The advice's lines, with what `--cpus-per-task` then means. Tasks that are not bound share their node's CPUs."""
    tasks, header = math.ceil(len(takes) / case.nodes), list(advice.header)
    for nth, line in enumerate(advice.header):
        if line.option == "cpus-per-task" and tasks == 1:
            header[nth] = replace(line, reason=f"{line.reason}; for one task on each node")
        elif line.option == "cpus-per-task":
            had = sum(take.began.cpus or 0 for take in takes if take.began) // len(takes) or case.cpus
            wanted = max(had, min(math.ceil(had * int(line.value or 0) / case.cpus), case.node_cpus // tasks))
            header[nth] = replace(line, value=str(wanted), was=str(had) if wanted != had else None)
            header.append(Directive("ntasks", str(len(takes))))
    return tuple(header)


def _finding(cause: str, case: Case, waits: Sequence[Waited], idle_s: dict[str, float], working_s: float) -> Finding:
    first = next(waited for waited in waits if waited.part == "work" and waited.cause == cause)
    title, advise = CAUSES[cause]
    advice, site = advise(case), _usual_site(first)
    code = f"`{site.function}`, {short_name(site.file)}:{site.line}, in " if site.function and site.file else ""
    when = "Between its first work and its last, " * (idle_s["work"] < _NEARLY_ALL * sum(idle_s.values()))
    where = f"{when}{100 * first.idle_s / idle_s['work']:.0f}% of the GPU's idle time is in {code}{_who(first)}."
    return Finding(cause, title, f"{where} {advice.evidence}", advice.remedy, case.share * working_s / HOUR)


def _usual_site(waited: Waited) -> Site:
    """The commonest stack, among those of the commonest line."""
    lines = Counter[int | None]()
    for site, count in waited.seen.sites.items():
        lines[site.line] += count
    return max(waited.seen.sites, key=lambda site: (lines[site.line], waited.seen.sites[site]))


def _processes(waited: Waited) -> int:
    """Workers may be started anew for each epoch, so they are counted by how many work at once."""
    if waited.place.role in ("main", "thread"):
        return len(waited.seen.pids)
    return min(len(waited.seen.pids), math.ceil(waited.seen.mean("at_once") - 0.05))


def _who(waited: Waited) -> str:
    return role_words(waited.place.role, _processes(waited), waited.place.program)


def role_words(role: str, count: int, program: str | None) -> str:
    if role in ("loader", "worker"):
        return counted(count, "loader worker" if role == "loader" else "worker")
    if role == "child":
        return f"the program {program}"
    thread = "the main thread" if role == "main" else "a background thread"
    return thread + (f" of {count} processes" if count > 1 else f" of {program}" if program else "")


def _table(waits: Sequence[Waited], idle_s: dict[str, float]) -> pl.DataFrame:
    rows = []
    for part in ("work", "start", "end", "gaps"):
        listed = [w for w in waits if w.part == part and w.seen.samples >= _FEWEST_LISTED and w.idle_s > 0]
        for waited in listed[:_MOST_LISTED]:
            site, place = _usual_site(waited), waited.place
            shares = (waited.in_stalls, waited.between)
            rows.append(
                (
                    *(part, waited.cause, round(100 * waited.idle_s / idle_s[part], 1), waited.idle_s / HOUR),
                    *(site.function, site.file, site.line, site.inside, " ← ".join(site.callers) or None),
                    *(place.role, place.program, _processes(waited)),
                    *(round(100 * share, 1) if part == "work" and waited.in_stalls else None for share in shares),
                )
            )
    return pl.DataFrame(rows, _PLACES, orient="row")


def _at_work(tally: Tally) -> pl.DataFrame:
    """Where the main thread spent the time in which the GPU worked. Gaps that are too short to place lie in there."""
    ranked = sorted(tally.at_work.items(), key=lambda item: -item[1].weight)
    listed = [Waited("gaps", None, place, seen.weight, seen=seen) for place, seen in ranked if place.function]
    return _table(listed, {"gaps": tally.weights[Moment.WORK]}).with_columns(gpu_hours=pl.lit(None, _REAL))
