"""The sentences about prices, which the pages and the terminal share."""

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.units import counted
from fallow.pricing.advice import Pricing, Rate
from fallow.pricing.first import FirstRate
from fallow.pricing.steering import DEAD_BAND_PCT, MOST_STEP
from fallow.report.render.figures import Answer, change, duration, number, percent

_VERDICTS = {
    "raise": f"The GPUs are the scarcer pool, so the rate rises, by at most {MOST_STEP:g} times a period.",
    "lower": f"The GPUs are the emptier pool, so the rate falls, by at most {1 - 1 / MOST_STEP:.0%} a period.",
    "balanced": f"That is balanced to about {DEAD_BAND_PCT} points, so the rate stays.",
    "both_full": "Both are full, so price is not the lever: it would only move the queue. More hardware would help.",
    "both_idle": "Both are mostly idle, so price is not the lever: there is too little work.",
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
_METHODS = {
    "speedup": "what a GPU replaces",
    "specification": "another GPU's speed-up, scaled by specification",
    "cost": "what it costs to own",
    "other_centres": "other centres' rates, which differ widely. Measure your own with `fallow price measure`",
}


def su(value: float | None) -> str:
    return number(value) if value is None or value >= 1000 else f"{value:.4g}"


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
    if not rate.su_per_gpu_hour:
        return Answer(question, "Unknown", " ".join([*filter(None, parts), "Give `fallow price` a --speedup."]), None)
    is_learnt = not is_first and rate.step and not rate.step.is_assumed
    basis = None if rate.su_per_gpu_hour == today and not is_first else "simulated" if is_learnt else "assumed"
    return Answer(question, f"{su(rate.su_per_gpu_hour)} SU", " ".join(filter(None, parts)), basis, _learnt(rate))


def balance(rate: Rate, pricing: Pricing, *, with_verdict: bool) -> str:
    if not (step := rate.step):
        return ""
    own, other = pricing.pool(rate.gpu_type), "the CPU nodes" if pricing.pool(CPU_POOL) else "the other GPUs"
    text = f"These GPUs were {percent(own.duty_pct)} full" if own else ""
    text += "." if own and step.other_duty_pct is None else f", and {other} {percent(step.other_duty_pct)}." * bool(own)
    verdict = _VERDICTS[step.verdict]
    is_fuller = own and own.duty_pct > (step.other_duty_pct or 0)
    if own and step.verdict == ("lower" if is_fuller else "raise"):
        way = "rises" if step.verdict == "raise" else "falls"
        verdict = f"The rate still {way}, because of the queue, or of an earlier change that is not yet fully felt."
    return f"{text} {verdict}".strip() if with_verdict else text


def _learnt(rate: Rate) -> str | None:
    step = rate.step
    if not (step and rate.chosen_by == "step" and step.elasticity_range and step.balancing_rate_range):
        return None
    (least, most), (low, high) = step.elasticity_range, step.balancing_rate_range
    source = "is assumed until a ledger holds two rates" if step.is_assumed else f"rests on {step.periods} periods"
    return (
        f"Balance probably lies between {su(low)} and {su(high)} SU. That {source}: a 10% rise would shift the "
        f"balance by {10 * least:.2g} to {10 * most:.2g}%."
    )


def beside(first: FirstRate) -> list[tuple[str, str]]:
    """The rates that the other methods and other centres give, as (label, figure) pairs."""
    rows = [
        (f"{way}: {line.label}", su(float(f"{line.su_per_gpu_hour:.3g}"))) if line else (f"{way}: {lacking}", "–")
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
    text = f"In proportion, one of {shards} shards costs {su(rate.su_per_shard_hour)} SU an hour"
    return text + (
        f", and each of MIG's 7 slices {su(rate.su_per_mig_slice_hour)}." if rate.su_per_mig_slice_hour else "."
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
        f"The log's jobs arrive again every {duration(pricing.outlook.period_s)}, and Fallow sets each period's rate. "
        f"Nobody knows how users respond until the price has moved, so this assumes that a 10% rise cuts GPU demand by "
        f"about {', '.join(first)} or {last}. Accounts stop when their budgets are spent."
    )
