"""The sentences about prices, which the pages and the terminal share."""

import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.units import HOUR, counted, listed
from fallow.pricing.advice import Pricing, Rate
from fallow.pricing.first import FirstRate
from fallow.pricing.forecast import PERIODS
from fallow.pricing.options import round_rate
from fallow.pricing.steering import DEAD_BAND_PCT
from fallow.report.render.figures import Answer, change, duration, number, percent

_VERDICTS = {
    "raise": "They are the scarcer, so the rate rises.",
    "lower": "They have more room, so the rate falls.",
    "balanced": f"That is even to about {DEAD_BAND_PCT} points, so the rate stays.",
    "within_variation": "Demand here varies enough from month to month to explain that gap, so the rate stays.",
    "at_floor": "The rate is at its floor, and can go no lower.",
    "at_ceiling": "The rate is at its ceiling, and can go no higher.",
    "both_full": "Everything is full, so a price would only move the queue. `fallow capacity` says what to buy.",
    "both_idle": "Everything is mostly idle, so no price would help: there is too little work.",
    "allocated_unused": (
        "But most of the GPU time that jobs held went unused, so price is not the lever. See the findings of "
        "`fallow report`, and tell users with `fallow notify`."
    ),
    "unresponsive": "Demand has hardly moved with the price, so price is not the lever. Perhaps budgets do not bind.",
    "nothing_to_balance": "No other pool is known, so there is nothing to balance against.",
    "no_rate": "No rate is in force yet. Set a first one, and run this again after a period.",
    "weights_changed": "Slurm's weights seem to have changed, so there is no step. Give --since, or --rate.",
    "too_short": "The period is too short to judge, so there is no step. That takes 7 days and 30 jobs a pool.",
}
_MOST_NAMED, _MOVES = 2, ("raise", "lower")
_METHODS = {
    "speedup": "what a GPU replaces",
    "specification": "another GPU's speed-up, scaled by specification",
    "cost": "what it costs to own",
    "other_centres": "other centres' rates, which differ widely. Measure your own with `fallow price measure`",
}


def su(value: float | None) -> str:
    """A rate that is charged, proposed or published."""
    return number(value) if value is None or value >= 1000 else f"{value:.4g}"


def about(value: float | None) -> str:
    """A rate that is only worked out."""
    return su(value and round_rate(value))


def name_of(pool: str) -> str:
    return "CPU nodes" if pool == CPU_POOL else pool or "GPU"


def answer(rate: Rate, pricing: Pricing) -> Answer:
    question = f"What should an hour on {'each ' + rate.gpu_type if rate.gpu_type else 'a GPU'} cost?"
    today = rate.current_su_per_gpu_hour
    parts = ["" if today is None else f"Today it costs {su(today)} SU." if today else "Today it is free."]
    is_first = rate.chosen_by == "first_rate" and rate.first_rate
    if rate.first_rate and is_first:
        parts.append(f"This is a first rate, from {_METHODS[rate.first_rate.method]}.")
    parts.append(balance(rate, pricing, with_verdict=not (is_first and today)))
    if rate.first_rate and rate.is_first_rate_refused:
        parts.append(
            f"The first rate of {su(rate.first_rate.su_per_gpu_hour)} SU is not used: demand points the other way."
        )
    if not rate.su_per_gpu_hour:
        return Answer(question, "Unknown", " ".join([*filter(None, parts), "Give `fallow price` a --speedup."]), None)
    is_learnt = not is_first and rate.step and not rate.step.is_assumed
    basis = None if rate.su_per_gpu_hour == today and not is_first else "simulated" if is_learnt else "assumed"
    return Answer(question, f"{su(rate.su_per_gpu_hour)} SU", " ".join(filter(None, parts)), basis, _learnt(rate))


def balance(rate: Rate, pricing: Pricing, *, with_verdict: bool) -> str:
    if not (step := rate.step):
        return ""
    own, others = pricing.pool(rate.gpu_type), [pool for pool in pricing.sides if pool.name != rate.gpu_type]
    rest = [f"{percent(pool.duty_pct)} for the {name_of(pool.name)}" for pool in others]
    rest = rest if len(rest) <= _MOST_NAMED else [f"a mean of {percent(step.other_duty_pct)} for the rest"]
    text = f"These GPUs were {percent(own.duty_pct)} full{', against ' * bool(rest)}{listed(rest)}." if own else ""
    verdict = _VERDICTS[step.verdict]
    if step.verdict.startswith("at_") and step.next_rate != rate.current_su_per_gpu_hour:
        verdict = f"Today's rate is beyond the {step.verdict.removeprefix('at_')}, so it moves there."
    if own and step.verdict == ("lower" if own.duty_pct > (step.other_duty_pct or 0) else "raise"):
        way = "rises" if step.verdict == "raise" else "falls"
        verdict = f"The rate still {way}, because of the queues, the other types' steps or earlier periods."
    return f"{text} {verdict}".strip() if with_verdict else text


def _learnt(rate: Rate) -> str | None:
    step = rate.step
    if not (step and rate.chosen_by == "step" and step.balancing_rate_range) or step.verdict.startswith("at_"):
        return None
    if step.is_assumed:
        return (
            "How far to move is a guess, until the ledger shows how users respond." if step.verdict in _MOVES else None
        )
    low, high = map(su, step.balancing_rate_range)
    return (
        None
        if low == high
        else f"By {step.periods} periods, the rate that evens out use is probably {low} to {high} SU."
    )


def ratios(pricing: Pricing) -> str | None:
    """What the fullest type would cost against the emptiest, which is what moves work between them."""
    pairs = [
        (pool.duty_pct, rate.gpu_type, rate.current_su_per_gpu_hour, rate.su_per_gpu_hour)
        for rate in pricing.rates
        if (pool := pricing.pool(rate.gpu_type)) and rate.current_su_per_gpu_hour and rate.su_per_gpu_hour
    ]
    if len(pairs) < 2:
        return None
    (_, empty, empty_today, empty_next), (_, full, full_today, full_next) = min(pairs), max(pairs)
    today, then = (
        f"{ratio:.2g}" if ratio < 10 else number(ratio) for ratio in (full_today / empty_today, full_next / empty_next)
    )
    if today == then:
        return None
    text = f"The fuller {name_of(full)} would cost {f'{then} times ' * (then != '1')}as much as the {name_of(empty)}"
    return f"{text}, against {'the same' if today == '1' else f'{today} times'} today."


def pool_rows(pricing: Pricing) -> list[dict[str, str]]:
    return [
        {
            "Hardware": name_of(pool.name),
            "GPUs or cores": number(pool.capacity),
            "How full": percent(pool.duty_pct),
            "Work that arrived": percent(pool.offered_pct),
            "Monthly swing": "–" if pool.variation_pct is None else f"±{pool.variation_pct:.0f}%",
            "Mean wait": duration(pool.mean_wait_s),
        }
        for pool in pricing.sides
    ]


def history_rows(pricing: Pricing) -> list[dict[str, str]]:
    """The ledger's earlier periods, latest first."""
    if pricing.history is None:
        return []
    names, rows = pricing.history["side"].unique(maintain_order=True), []
    for (since, until), pools in pricing.history.group_by("since", "until", maintain_order=True):
        cells = {
            name: f"{su(rate)} SU, " * bool(rate) + f"{percent(duty_pct)} full"
            for name, rate, duty_pct in pools.select("side", "su_per_gpu_hour", "duty_pct").rows()
        }
        rows.append(
            {"Period": f"{since:%Y-%m-%d} to {until:%Y-%m-%d}"} | {name_of(own): cells.get(own, "–") for own in names}
        )
    return rows[::-1]


def outlook_rows(pricing: Pricing) -> list[dict[str, str]]:
    """Where each pool ends up, from the least to the most that the assumed responses give."""
    assert pricing.outlook
    first, last = PERIODS - 3, PERIODS
    late = pricing.outlook.periods.filter(pl.col("period") >= first).group_by("side", "elasticity", maintain_order=True)
    columns = {
        "SU": ("su_per_gpu_hour", about),
        "How full": ("duty_pct", percent),
        "Mean wait": ("mean_wait_s", duration),
    }
    return [
        {f"Periods {first} to {last}": name_of(name)}
        | {
            label: " to ".join(dict.fromkeys(map(shown, rows[column].sort().gather([0, -1]))))
            for label, (column, shown) in columns.items()
        }
        for (name,), rows in late.mean().group_by("side", maintain_order=True)
    ]


def beside(first: FirstRate) -> list[tuple[str, str]]:
    """The rates that the other methods and other centres give, as (label, figure) pairs."""
    rows = [
        (f"{way}: {line.label}", about(line.su_per_gpu_hour)) if line else (f"{way}: {lacking}", "–")
        for way, line, lacking in (
            ("By cost", first.by_cost, "needs --gpu-cost and --core-cost"),
            ("By specification", first.by_specification, "is known for V100, A100 and H100"),
        )
    ]
    for rate in first.other_centres:
        label = f"{rate.centre}, {rate.model or 'its GPU'} ({rate.dated or 'undated'}, {rate.source})"
        rows.append((label, su(rate.su_per_gpu_hour)))
    return rows


def parts_of_a_gpu(rate: Rate) -> str:
    shards = round((rate.su_per_gpu_hour or 0) / (rate.su_per_shard_hour or 1))
    text = f"{name_of(rate.gpu_type)}: one of {shards} shards costs {about(rate.su_per_shard_hour)} SU an hour"
    return text + (
        f", and each of MIG's 7 slices {about(rate.su_per_mig_slice_hour)}." if rate.su_per_mig_slice_hour else "."
    )


def who_pays(pricing: Pricing) -> str:
    if not (bills := pricing.bills):
        return ""
    text = f"The same jobs would cost {number(bills.proposed_su)} SU"
    if not bills.current_su:
        return f"{text}. Nothing says what they cost today."
    text += f", against {number(bills.current_su)} today ({change(100 * (bills.proposed_su / bills.current_su - 1))})."
    for noun, table in (("account", bills.by_account), ("user", bills.by_user)):
        if table is not None:
            more, less = (table["change_su"] > 0).sum(), (table["change_su"] < 0).sum()
            text += f" Of {counted(table.height, noun)}, {more:,} would pay more and {less:,} less."
    if (neutral := pricing.revenue_neutral) and neutral.is_applied:
        text += (
            f" To keep the total, every charge here is multiplied by {neutral.factor:g}, for cores and for the rates "
            "above alike. Multiply each QOS's UsageFactor by that, or divide all budgets by it."
        )
    elif neutral and neutral.factor != 1:
        text += f" Multiplying every charge by {neutral.factor:g} would keep the total: add --revenue-neutral."
    return text


def how_to_apply(pricing: Pricing) -> str:
    text = "Put each on its partition's line in slurm.conf, or try it with "
    text += "`scontrol update PartitionName=NAME TRESBillingWeights=WEIGHTS`."
    if {flaw.rule for flaw in pricing.audit} & {"memory_suffix", "truncation", "blocked_gpus"}:
        text += " They keep today's weights for CPUs and memory, so mend the flaws in those by hand."
    if pricing.missing_tres:
        needed = ", ".join(pricing.missing_tres)
        text += f" First make sure that AccountingStorageTRES lists {needed}, or slurmctld will not start."
    return text


def assumptions(pricing: Pricing) -> str:
    assert pricing.outlook
    *first, last = (f"{10 * elasticity:g}%" for elasticity in pricing.outlook.elasticities)
    return (
        f"Suppose that the same jobs arrive every {duration(pricing.outlook.period_s)}, and the rates take a step each "
        f"time. Nobody knows how users respond until a price has moved. The ranges assume that a 10% rise sends about "
        f"{', '.join(first)} or {last} of a type's work to the CPUs or elsewhere, and as much again to other types. "
        f"Later steps may take back the first, once work has moved.{_overshoot(pricing)}"
    )


def _overshoot(pricing: Pricing) -> str:
    assert pricing.outlook
    today_s = max(HOUR, *(pool.mean_wait_s or 0 for pool in pricing.sides))
    jammed = pricing.outlook.periods.filter(pl.col("period") == 1, pl.col("mean_wait_s") > 2 * today_s)
    names = listed([name_of(name) for name in jammed["side"].unique(maintain_order=True)])
    warning = f" If users respond strongly, the first step overloads the {names} for a period, so watch that queue."
    return warning if names else ""
