"""The sentences and tables about a purchase, which the page and the terminal share."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from fallow.capacity.result import Capacity, Move, Option, Purchase, TypeAdvice
from fallow.capacity.search import MOST_TIMES
from fallow.capacity.strategies import ASSUMED_USERS_PCT
from fallow.model.units import HOUR, MINUTE, counted, listed
from fallow.pricing.options import rounded
from fallow.replay.changes.base import span
from fallow.report.render.figures import UNKNOWN, Answer, change, duration, number, percent, size
from fallow.report.scenarios.plan import action

QUESTION = "Should we buy GPUs?"
_DOUBTS = {
    "contradicted": "The log does not fit the cluster as it is described. Check --cluster.",
    "poor_fit": "The replay does not match the recorded waits, so any number could be its own error.",
    "too_few_jobs": "The log has too few jobs. Give a longer one.",
    "too_short": "The log is too short for the length of its jobs. Give a longer one.",
    "unexplained_waits": "Jobs waited, but the replay has room for them, so more GPUs may not be the cure.",
    "unknown_waits": "The log records no waits to check a replay against.",
}
_OBSTACLES = {
    "poor_fit": "the replay does not match their recorded waits",
    "too_large": "some of them do not fit the GPUs or the nodes that would take them",
    "limits": "they wait for limits on users or accounts, not for hardware",
    "downtime": "they wait through maintenance, reservations or outages",
    "scheduler": "the scheduler itself takes that long to start a job",
    "bursts": f"they come in bursts that {MOST_TIMES} times the GPUs would not hold",
}
_SCARCE = {
    "gpus": "GPUs",
    "cpus": "CPUs",
    "memory": "Host memory",
    "cpus_and_memory": "CPUs and host memory",
    "limits": "Limits on users",
    "downtime": "Down time",
}
_RELIEFS = {
    "cpus": "plenty of CPUs in their nodes",
    "memory": "plenty of memory in their nodes",
    "cpus_and_memory": "plenty of CPUs and memory in their nodes",
    "limits": "no limits on users or accounts",
    "downtime": "no maintenance, reservations or outages",
}
_FITS = {"good": "The replay matches the record well.", "fair": "The replay matches the record only roughly."}


def name_of(gpu_type: str | None) -> str:
    return gpu_type or "GPU"


def gpus_of(purchases: Iterable[Purchase]) -> str:
    return listed([counted(own.gpus, f"{own.gpu_type} GPU".strip()) for own in purchases])


def _target(seconds: float) -> str:
    return "1 h" if seconds == HOUR else span(seconds)


def goal(result: Capacity) -> str:
    text = f"The target is a mean wait of at most {_target(result.target_wait_s)} for the jobs of each type of GPU"
    if not result.growth_pct:
        return f"{text}, at today's demand."
    ahead = f"{result.years:g} year{'s' * (result.years != 1)}"
    return f"{text}, for {ahead}, while demand changes by {change(result.growth_pct)} a year."


def answer(result: Capacity) -> Answer:
    if result.doubt:
        return Answer(QUESTION, "Cannot say", " ".join([_DOUBTS[result.doubt], *result.remedies]), None)
    rest, sure = [*_retired(result), *_obstacles(result), *result.remedies], _how_sure(result)
    if result.verdict != "buy":
        figure = {"enough": "No", "unreachable": "No purchase meets the target", "unknown": "Cannot say"}[
            result.verdict
        ]
        text = ["The GPUs that are there meet the target."] * (result.verdict == "enough")
        basis = None if result.verdict == "unknown" else result.basis
        return Answer(QUESTION, figure, " ".join(text + rest), basis, sure if basis else None)
    chosen = result.options[0]
    none = [
        name_of(row.gpu_type)
        for row in result.by_gpu_type
        if row.add_gpus == 0 and row.gpus and row.replaced_by is None
    ]
    texts = [_when(result), *_costs(chosen, result.currency)]
    texts += [f"Buy no {' or '.join(none)} GPUs."] * bool(none) + rest
    if saving := [own for own in result.free_options if _saves(own, chosen)]:
        free = min(saving, key=_count)
        left = f"only {gpus_of(free.purchases)}" if free.purchases else "no purchase"
        texts.append(f"But first try what costs nothing, below: if it works as simulated, {left} would be needed.")
    return Answer(QUESTION, f"Buy {gpus_of(chosen.purchases)}", " ".join(texts), chosen.basis, sure)


def _count(option: Option) -> int:
    return sum(own.gpus for own in option.purchases)


def _saves(free: Option, chosen: Option) -> bool:
    if free.cost_a_year is None or chosen.cost_a_year is None:
        return free.meets_target and _count(free) < _count(chosen)
    return free.meets_target and free.cost_a_year < chosen.cost_a_year


def _when(result: Capacity) -> str:
    nodes = counted(sum(own.nodes for own in result.schedule), "node")
    dates = {own.by: [other for other in result.schedule if other.by == own.by] for own in result.schedule}

    def due(by: datetime | None) -> str:
        return f"by {by:%B %Y}" if by and by > result.until else "now"

    if len(dates) == 1:
        return f"That is {nodes}, needed {due(next(iter(dates)))}."
    return f"That is {nodes}: {'; '.join(f'{gpus_of(own)} {due(by)}' for by, own in dates.items())}."


def _costs(option: Option, currency: str) -> Iterator[str]:
    if option.price:
        yield f"They cost {_money(option.price)} {currency}, or {_money(option.cost_a_year)} a year to own and run."


def _money(amount: float | None) -> str:
    return number(amount and rounded(amount))


def _retired(result: Capacity) -> Iterator[str]:
    for row in result.by_gpu_type:
        if row.replaced_by is not None:
            yield f"The {name_of(row.replaced_by)} GPUs take the jobs of the retired {name_of(row.gpu_type)} type."


def _obstacles(result: Capacity) -> Iterator[str]:
    for row in (row for row in result.by_gpu_type if row.obstacle and row.gpus):
        assert row.obstacle
        what = "There is no number" if row.obstacle == "poor_fit" else "No purchase meets the target"
        yield f"{what} for the {name_of(row.gpu_type)} jobs: {_OBSTACLES[row.obstacle]}."
        if row.least_wait_s is not None:
            yield f"With {MOST_TIMES} times the GPUs, they would still wait {duration(row.least_wait_s)}."


def _how_sure(result: Capacity) -> str:
    grade = "fair" if any(row.grade == "fair" for row in result.by_gpu_type) else result.grade
    ranges = [f"{text} {row.gpu_type} GPUs".replace("  ", " ") for row in result.by_gpu_type if (text := _range(row))]
    spread = f"With the ups and downs of demand and the replay's error, it could take {listed(ranges)}."
    return " ".join(
        filter(None, [_FITS.get(grade or ""), spread * bool(ranges), "Shorter waits may draw more demand."])
    )


def _range(row: TypeAdvice) -> str | None:
    least, most = row.add_gpus_range or (0, 0)
    return None if least == most else f"{least:,} or more" if most is None else f"{least:,} to {most:,}"


def type_rows(result: Capacity) -> list[dict[str, str]]:
    def trend(row: TypeAdvice) -> str:
        if not row.trend:
            return UNKNOWN
        least, most = row.trend.growth_range_pct
        low, middle, high = (change(max(-100, pct)) for pct in (least, row.trend.growth_pct, most))
        return f"{'none clear' if least < 0 < most else middle} ({low} to {high})"

    return [
        {
            "Type": name_of(row.gpu_type) + " (new)" * (not row.gpus),
            "GPUs": number(row.gpus),
            "How full": percent(row.used_pct),
            "Mean wait": duration(row.mean_wait_s),
            "Waits for": _SCARCE.get(row.waits_for or "", UNKNOWN),
            "Trend a year": trend(row),
            "Buy": "retire" if row.replaced_by is not None else number(row.add_gpus),
        }
        for row in result.by_gpu_type
    ]


def bottlenecks(result: Capacity) -> Iterator[str]:
    for row in result.by_gpu_type:
        name, today, then = (
            name_of(row.gpu_type),
            duration(row.replayed_mean_wait_s),
            duration(row.relieved_mean_wait_s),
        )
        if row.waits_for == "gpus":
            yield f"The {name} jobs wait for GPUs: with plenty of CPUs and host memory, they would still wait {then}."
        elif row.waits_for:
            relief = _RELIEFS[row.waits_for]
            yield f"The {name} jobs do not mainly wait for GPUs: with {relief}, they would wait {then}, not {today}."


def free_rows(result: Capacity) -> list[dict[str, str]]:
    def label(option: Option) -> str:
        return (
            "Both"
            if option.steps and option.moves
            else "The plan's steps"
            if option.steps
            else "Move jobs to idle GPUs"
        )

    def left(option: Option) -> str:
        is_useless = result.options and option.purchases and not _saves(option, result.options[0])
        return "no less" if is_useless else _bought(option)

    rows = [("Change nothing", own, _bought(own)) for own in result.options[:1]]
    rows += [(label(own), own, left(own)) for own in result.free_options]
    return [
        {"Change": name, "Longest mean wait": _unaided(result, own), "Still to buy": text} for name, own, text in rows
    ]


def _unaided(result: Capacity, option: Option) -> str:
    """A wait of over a twentieth of the log's length is that of a queue that grows all through it."""
    if (wait_s := option.unaided_mean_wait_s) is None:
        return "some jobs cannot run"
    return "grows without end" if 20 * wait_s > (result.until - result.since).total_seconds() else duration(wait_s)


def _bought(option: Option) -> str:
    text = gpus_of(option.purchases) or "nothing"
    return text if option.meets_target else f"{text}, and the target is missed"


def free_notes(result: Capacity) -> Iterator[str]:
    for option in (own for own in result.free_options if not (own.steps and own.moves)):
        if option.steps:
            steps = (action(own.change, "gpus") + " (the site's decision)" * own.is_decision for own in option.steps)
            yield f"The plan's steps: {'. '.join(steps)}. `fallow recommend` says what they cost users."
        if option.moves:
            moved = f"With no purchase, {counted(option.moved_jobs or 0, 'job')} would move"
            longer = f", and run {duration(option.added_run_s)} longer on average." * (
                (option.added_run_s or 0) >= MINUTE
            )
            yield " ".join([*map(_move, option.moves), moved + (longer or ".")])


def _move(move: Move) -> str:
    text = f"Moving: {name_of(move.source)} jobs may also start on the {move.target} GPUs"
    text += f", where they are assumed to run {move.slowdown:g} times as long." if move.slowdown > 1 else "."
    if move.fit == "measured":
        return f"{text} Only jobs whose measured memory fits {size(move.target_memory_mib)} do."
    if move.fit == "assumed":
        return f"{text} Which jobs fit their memory is not known, so {ASSUMED_USERS_PCT}% of the users are assumed to."
    return text


def option_rows(result: Capacity) -> list[dict[str, str]]:
    return [
        {
            "Buy": _bought(own),
            "Nodes": number(sum(purchase.nodes for purchase in own.purchases)),
            "Longest mean wait": duration(own.mean_wait_s),
            f"Price, {result.currency}": _money(own.price),
            "Power, kW": number(own.power_kw),
            "Cost a year": _money(own.cost_a_year),
        }
        for own in result.options
    ]


def option_notes(result: Capacity) -> Iterator[str]:
    for row in (row for row in result.by_gpu_type if row.speedup):
        yield f"The {row.gpu_type} is assumed to run {name_of(row.like)} jobs {row.speedup:g} times as fast."
    if any(own.price is None for own in result.options):
        yield "Give each type's price with `--gpu-cost` to rank the options by cost."
    else:
        yield "The cost a year spreads the price over the lifetime, and adds staff and any known power with cooling."
    yield "Power is at full load. Without `--gpu-watts`, it is the maker's figure for the cards alone."
