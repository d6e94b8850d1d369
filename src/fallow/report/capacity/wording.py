"""The sentences and tables about a purchase, which the page and the terminal share."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from fallow.capacity.result import Capacity, FreeStep, Move, Option, Purchase, TypeAdvice
from fallow.capacity.search import MOST_TIMES
from fallow.capacity.strategies import ASSUMED_USERS_PCT
from fallow.model.units import HOUR, MINUTE, counted, listed, rounded
from fallow.replay.changes.base import span
from fallow.report.render.figures import UNKNOWN, Answer, change, duration, number, percent, size
from fallow.report.scenarios.plan import action, cost_to_users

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
    "poor_fit": "the replay does not match their recorded waits, or has too few of them to tell",
    "too_large": "some of them do not fit the GPUs or the nodes that would take them",
    "limits": "they wait for limits on users or accounts, not for hardware",
    "downtime": "they wait through maintenance, reservations or outages",
    "scheduler": "the scheduler itself takes that long to start a job",
    "bursts": f"they come in bursts that over {MOST_TIMES} times the GPUs would not hold",
}
_SCARCE = {
    "gpus": "GPUs",
    "cpus": "CPUs",
    "memory": "Host memory",
    "cpus_and_memory": "CPUs and host memory",
    "limits": "Limits",
    "downtime": "Down time",
}
_RELIEFS = {
    "cpus": "plenty of CPUs in their nodes",
    "memory": "plenty of memory in their nodes",
    "cpus_and_memory": "plenty of CPUs and memory in their nodes",
    "limits": "no limits on users or accounts",
    "downtime": "no GPUs down, reserved or out of use for reasons that the log does not give",
}
_WIDEST_TREND_PCT = 100
_NEVER = "No purchase meets the target"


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
    if result.growth_pct < 0:
        return f"{text}. Demand is to fall, so today's decides."
    ahead = f"{result.years:g} year{'s' * (result.years != 1)}"
    return f"{text}, for {ahead}, while demand grows by {result.growth_pct:g}% a year."


def answer(result: Capacity) -> Answer:
    if result.doubt:
        return Answer(QUESTION, "Cannot say", " ".join([_DOUBTS[result.doubt], *result.remedies]), None)
    rest, sure = [*_retired(result), *_obstacles(result), *result.remedies, *_try_first(result)], _how_sure(result)
    if result.verdict == "unknown":
        return Answer(QUESTION, "Cannot say", " ".join(rest), None)
    if result.verdict != "buy":
        figure, text = (
            ("No", ["The GPUs that are there meet the target."]) if result.verdict == "enough" else (_NEVER, [])
        )
        return Answer(QUESTION, figure, " ".join(text + rest), result.basis, sure)
    chosen, rows = result.options[0], result.by_gpu_type
    figure, texts = f"Buy {gpus_of(chosen.purchases)}", [_when(result), *_costs(chosen, result.costs.currency)]
    if none := [name_of(row.gpu_type) for row in rows if row.add_gpus == 0 and row.gpus and row.replaced_by is None]:
        texts.append(f"Buy no {' or '.join(none)} GPUs.")
    missing = [row for row in rows if (row.mean_wait_s or 0) > result.target_wait_s and not row.obstacle]
    others = [row for row in missing if row.waits_for not in (None, "gpus")]
    if others and others == missing:
        causes = listed([*dict.fromkeys(_SCARCE[row.waits_for or ""] for row in others)])
        causes = causes if causes.startswith("CPU") else causes.lower()
        figure, texts = (
            f"Not yet: jobs wait for {causes}",
            [f"If that stays as it is, {figure[0].lower()}{figure[1:]}.", *texts],
        )
    texts = [*map(_bottleneck, others), *texts]
    return Answer(QUESTION, figure, " ".join(texts + rest), chosen.basis, f"{sure} Shorter waits may draw more demand.")


def _try_first(result: Capacity) -> Iterator[str]:
    if saving := [own for own in result.free_options if own.saves]:
        free = min(saving, key=lambda option: sum(own.gpus for own in option.purchases))
        left = f"only {gpus_of(free.purchases)}" if free.purchases else "no purchase"
        yield f"But first try what costs nothing, below. If it works as {free.basis}, {left} would be needed."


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
        if row.replaced_by is not None and row.slowdown:
            text = f"The retired {name_of(row.gpu_type)} type's jobs go to the {name_of(row.replaced_by)} GPUs"
            yield f"{text}, where they are assumed to run {_pace(row.slowdown)}."


def _pace(slowdown: float) -> str:
    if slowdown == 1:
        return "as fast as today"
    return f"{slowdown:.3g} times as long" if slowdown > 1 else f"{1 / slowdown:.3g} times as fast"


def _obstacles(result: Capacity) -> Iterator[str]:
    for row in (row for row in result.by_gpu_type if row.gpus):
        if row.obstacle:
            what = "Fallow cannot say how many GPUs are needed" if row.obstacle == "poor_fit" else _NEVER
            yield f"{what} for the {name_of(row.gpu_type)} jobs: {_OBSTACLES[row.obstacle]}."
        if row.least_wait_s is not None:
            yield f"With over {MOST_TIMES} times the GPUs, they would still wait {duration(row.least_wait_s)}."


def _how_sure(result: Capacity) -> str:
    grades = {result.grade, *(row.grade for row in result.by_gpu_type)}
    text = f"Replaying the log matches its waits {'only roughly' if 'fair' in grades else 'well'}"
    text += ", for the other types." if "poor" in grades else "."
    ranges = [f"{own} {row.gpu_type} GPUs".replace("  ", " ") for row in result.by_gpu_type if (own := _range(row))]
    spread = f"With the ups and downs of demand and the replay's error, it could take {listed(ranges)}."
    return f"{text} {spread}" if ranges else text


def _range(row: TypeAdvice) -> str | None:
    least, most = row.add_gpus_range or (0, 0)
    return None if least == most else f"{least:,} or more" if most is None else f"{least:,} to {most:,}"


def type_rows(result: Capacity) -> list[dict[str, str]]:
    def trend(row: TypeAdvice) -> str:
        if not row.trend:
            return UNKNOWN
        least, most = row.trend.growth_range_pct
        if least < 0 < most and most - least > _WIDEST_TREND_PCT:
            return "too short a log to tell"
        low, middle, high = (change(max(-100, pct)) for pct in (least, row.trend.growth_pct, most))
        return f"{middle} ({low} to {high})"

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


def type_notes(result: Capacity) -> Iterator[str]:
    yield from (_bottleneck(row) for row in result.by_gpu_type if row.waits_for)
    bought = {own.gpu_type for option in result.options for own in option.purchases}
    for row in (row for row in result.by_gpu_type if row.speedup and not result.doubt):
        text = f"The {row.gpu_type} is assumed to run {name_of(row.like)} jobs {_pace(1 / (row.speedup or 1))}"
        text += (
            f", and has {size(row.memory_mib)} of memory." if row.memory_mib else ", and to have the memory for all."
        )
        if row.obstacle == "too_large":
            text += " It is no option, because too few jobs are known to fit it."
        elif row.obstacle:
            text += f" It is no option for those jobs: {_OBSTACLES[row.obstacle]}."
        elif row.gpu_type not in bought:
            text += " Those jobs meet the target without it."
        yield text


def _bottleneck(row: TypeAdvice) -> str:
    name, today, then = name_of(row.gpu_type), duration(row.mean_wait_s), duration(row.relieved_mean_wait_s)
    if row.waits_for == "gpus":
        return f"The {name} jobs wait for GPUs: with plenty of CPUs and host memory, they would still wait {then}."
    text = f"The {name} jobs do not mainly wait for GPUs: with {_RELIEFS[row.waits_for or '']}"
    advice = " Smaller requests would cost nothing." * (row.waits_for not in ("limits", "downtime"))
    return f"{text}, they would wait {then}, not {today}.{advice}"


def basis_of(options: Iterable[Option]) -> str:
    return "assumed" if any(own.basis == "assumed" for own in options) else "simulated"


def free_rows(result: Capacity) -> list[dict[str, str]]:
    def row(option: Option) -> dict[str, str]:
        label = "Both" if option.moves else "Change how jobs run"
        wait = (
            "some jobs cannot run"
            if option.wait_without_purchase_s is None
            else duration(option.wait_without_purchase_s)
        )
        is_useless = option.saves is False and option.meets_target
        return {
            "Change": label if option.steps else "Move jobs to idle GPUs" if option.moves else "None",
            "Mean wait, if nothing is bought": wait + ", and growing" * option.is_queue_growing,
            "Still to buy": "the same or more" if is_useless else _bought(option),
        }

    return [row(option) for option in (*result.options[:1], *result.free_options)]


def _bought(option: Option) -> str:
    text = gpus_of(option.purchases) or "nothing"
    return text if option.meets_target else f"{text}, and the target is missed"


def free_notes(result: Capacity) -> Iterator[str]:
    for option in (own for own in result.free_options if not (own.steps and own.moves)):
        if option.steps:
            yield (
                "How jobs run, as Fallow's report advises, with the cost to users in the log's later half: "
                + " ".join(f"({nth}) {_step(step)}" for nth, step in enumerate(option.steps, 1))
            )
        if option.moves:
            moved = f"With no purchase, {counted(option.moved_jobs or 0, 'job')} would move"
            if (option.added_run_s or 0) >= MINUTE:
                moved += f", and run {duration(option.added_run_s)} longer on average"
            fits = dict.fromkeys(filter(None, map(_which_fit, option.moves)))
            yield " ".join([*map(_move, option.moves), *fits, f"{moved}."])


def _step(step: FreeStep) -> str:
    decision = ", which is the site's decision" * step.is_decision
    cost = (
        "The heaviest users wait longer."
        if step.change.user_cap
        else cost_to_users(step.change, step.job_changes, step.sharing)
    )
    return f"{action(step.change, 'gpus')}{decision}. {cost}".strip()


def _move(move: Move) -> str:
    text = f"Let {name_of(move.source)} jobs also start on the {move.target} GPUs"
    return f"{text}, where they are assumed to run {_pace(move.slowdown)}."


def _which_fit(move: Move) -> str | None:
    if move.fit == "measured":
        return f"Only jobs that were measured to fit in {size(move.target_memory_mib)} move."
    unknown = (
        f"It is not known which jobs fit the memory there, so {ASSUMED_USERS_PCT}% of the users are assumed to move."
    )
    return unknown if move.fit == "assumed" else None


def option_rows(result: Capacity) -> list[dict[str, str]]:
    return [
        {
            "Buy": _bought(own),
            "Nodes": number(sum(purchase.nodes for purchase in own.purchases)),
            "Mean wait": duration(own.mean_wait_s),
            f"Price, {result.costs.currency}": _money(own.price),
            "Power, kW": number(own.power_kw),
            "Cost a year": _money(own.cost_a_year),
        }
        for own in result.options
    ]


def option_notes(result: Capacity) -> Iterator[str]:
    costs = result.costs
    if any(own.price is None for own in result.options):
        yield "The options are ranked by cost once each type has a price (`--gpu-cost`)."
    else:
        years, staff_pct = costs.lifetime_years, costs.staff_pct
        yield f"The cost a year spreads the price over {years:g} years, and adds {staff_pct:g}% of it for staff."
        if result.counts_power:
            yield f"It counts power at {costs.per_kwh:g} {costs.currency} a kWh, times {costs.pue:g} for cooling."
        else:
            yield "It leaves out power, which is not known for every type (`--gpu-watts`)."
    yield "Power is at full load, and for the cards alone unless it was given."
