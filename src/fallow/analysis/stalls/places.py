"""The places that the GPUs waited for, each with its share of the idle time and its cause."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fallow.analysis.stalls.idleness import Idleness, Moment
from fallow.analysis.stalls.tally import Place, Seen, Tally
from fallow.model.samples.threads import State

PARTS = {Moment.START: "start", Moment.STALL: "work", Moment.WORK: "work", Moment.END: "end"}
_CAUSES: dict[int, str] = {State.STORAGE: "storage", State.NETWORK: "communication", State.SLEEPING: "sleep"}
# The CPUs count as full from this share, and a thread as short of them if it is queued for this share of its time.
_FULL, _QUEUED = 0.85, 0.4
# More cores than one thread can use, with room for a late reading.
_SEVERAL = 1.5
# Writing to the page cache takes CPU time, and no wait.
_WRITING_MIB_S, _READING_MIB_S = 20, 1
# A function counts as reading if it waits for storage for this long, for each second that it computes.
_WAITING = 0.5


@dataclass
class Waited:
    """The idle GPU-seconds that one function accounts for, in one part of the run and for one cause."""

    part: str
    cause: str | None
    place: Place
    idle_s: float = 0
    in_stalls: float = 0
    between: float = 0
    seen: Seen = field(default_factory=Seen)


def waited_for(tally: Tally, gpus: Sequence[Idleness]) -> list[Waited]:
    """The costliest first."""
    found: dict[tuple[object, ...], Waited] = {}
    for part, place, seen, idle_s in _shares(tally, gpus):
        waited = found.setdefault((part, place), Waited(part, None, place))
        waited.idle_s += idle_s
        waited.seen.add(seen)
    for waited in found.values():
        waited.in_stalls, waited.between = _presence(tally, waited.place)
        on_storage = found.get((waited.part, waited.place._replace(state=State.STORAGE)))
        waited.cause = _cause(waited, on_storage.idle_s if on_storage else 0)
    merged: dict[tuple[object, ...], Waited] = {}
    for waited in sorted(found.values(), key=lambda waited: -waited.idle_s):
        first = merged.setdefault((waited.part, waited.cause, *waited.place[:-1]), waited)
        if first is not waited:
            first.idle_s += waited.idle_s
            first.in_stalls, first.between = (
                min(1, first.in_stalls + waited.in_stalls),
                min(1, first.between + waited.between),
            )
            first.seen.add(waited.seen)
    return sorted(merged.values(), key=lambda waited: -waited.idle_s)


def _shares(tally: Tally, gpus: Sequence[Idleness]) -> Iterator[tuple[str, Place, Seen, float]]:
    """The GPUs' samples give the idle time, and the threads' samples only divide it."""
    by_moment = defaultdict[int, dict[Place, Seen]](dict)
    for (moment, place), seen in tally.waited_for.items():
        in_stalls, between = _presence(tally, place)
        # The code that feeds the GPU shows in a stall only because the GPU's reading comes late.
        if not (moment == Moment.STALL and place.role == "main" and between > _SEVERAL * in_stalls):
            by_moment[moment][place] = seen
    for moment, part in PARTS.items():
        seconds, weight = sum(gpu.seconds[moment] for gpu in gpus), sum(s.weight for s in by_moment[moment].values())
        if moment == Moment.WORK and weight:
            seconds = min(seconds * weight / tally.weights[moment], sum(gpu.gaps_s for gpu in gpus))
        for place, seen in by_moment[moment].items():
            yield part, place, seen, seconds * seen.weight / weight


def _presence(tally: Tally, place: Place) -> tuple[float, float]:
    """The share of the samples that have the place on a stack: in stalls, and between them."""

    def share(*moments: Moment) -> float:
        return sum(tally.present[m, place] for m in moments) / (sum(tally.weights[m] for m in moments) or 1)

    # Short bursts are all edge.
    has_work = tally.weights[Moment.WORK] >= tally.weights[Moment.EDGE] / 4
    return share(Moment.STALL), share(Moment.WORK) if has_work else share(Moment.WORK, Moment.EDGE)


def _cause(waited: Waited, on_storage_s: float) -> str | None:
    place, mean = waited.place, waited.seen.mean
    if mean("starts_worker") >= 0.5:
        return "worker_start"
    if place.state != State.RUNNING:
        # If the GPU works just as often while its process waits there, that wait explains nothing.
        is_beside = place.role == "main" and place.state != State.STORAGE and waited.between > 0.9 * waited.in_stalls
        return None if is_beside and waited.part == "work" else _CAUSES.get(place.state)
    queued = mean("queued") / (mean("queued") + mean("thread_cores") or 1)
    # Many short reads take CPU time too, in the kernel, and each ends in a wait for a core.
    reads = mean("read_mib_s") >= _READING_MIB_S and 2 * mean("in_kernel") >= mean("thread_cores")
    waits = place.function and on_storage_s > _WAITING * (1 - queued) * waited.idle_s
    if reads or waits or mean("written_mib_s") >= _WRITING_MIB_S:
        return "storage"
    is_parallel = max(mean("at_once"), mean("process_cores")) >= _SEVERAL
    feeds = place.role in ("loader", "worker") or (place.role == "thread" and mean("wants_input") >= 0.5)
    is_full = mean("demand") >= _FULL * mean("cpus")
    if (is_full and (feeds or is_parallel)) or (queued >= _QUEUED and mean("demand") >= _SEVERAL):
        return "few_cpus"
    return "few_workers" if feeds or is_parallel or mean("wants_input") >= 0.5 else "serial"
