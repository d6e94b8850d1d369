"""The rules. Each is a condition on a run's facts, so that a million runs are judged at once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import polars as pl

from fallow.analysis.findings import evidence
from fallow.analysis.findings.evidence import Facts
from fallow.config import Thresholds
from fallow.sharing.mig import COMPUTE_SLICES, MEMORY_SLICES, MIG_CARDS, PROFILES

# Room for a peak between two readings.
FIT = 1.2
# The share of the memory that the smallest instance of so many slices has.
_SLICES = dict(sorted({found.compute: found.memory / MEMORY_SLICES for found in reversed(PROFILES)}.items()))
c = pl.col


@dataclass(frozen=True)
class Rule:
    """`hours` is null where the rule does not apply. Only a rule that `is_waste` puts a job on a list or in a mail."""

    name: str
    title: str
    hours: Callable[[Thresholds], pl.Expr]
    evidence: Callable[[Facts], str]
    remedy: str
    is_waste: bool = True


@dataclass(frozen=True)
class Finding:
    """`gpu_hours` are at stake: the most that the remedy could free. Findings can overlap, so they do not add."""

    rule: str
    title: str
    evidence: str
    remedy: str
    gpu_hours: float


def with_verdicts(facts: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Adds each rule's hours as `rule NAME`."""
    facts = facts.with_columns(mig_slices_needed=_slices_needed())
    return facts.with_columns(rule.hours(limits).cast(pl.Float64).alias(column(rule)) for rule in RULES)


def with_stakes(facts: pl.DataFrame, exempt: Collection[str] = ()) -> pl.DataFrame:
    """Without the `exempt` rules, and with `at_stake_gpu_hours`, those of the largest waste."""
    facts = facts.with_columns(pl.lit(None, pl.Float64).alias(column(rule)) for rule in RULES if rule.name in exempt)
    return facts.with_columns(at_stake_gpu_hours=pl.max_horizontal(column(rule) for rule in RULES if rule.is_waste))


def column(rule: Rule) -> str:
    return f"rule {rule.name}"


def findings_of(facts: Facts) -> tuple[Finding, ...]:
    """For one row of `with_verdicts`. Most hours first."""
    found = (
        Finding(rule.name, rule.title, rule.evidence(facts), rule.remedy, hours)
        for rule in RULES
        if (hours := facts[column(rule)]) is not None
    )
    return tuple(sorted(found, key=lambda finding: -finding.gpu_hours))


def rule_names() -> pl.Expr:
    """With commas, and null for none."""
    named = (pl.when(c(column(rule)).is_not_null()).then(pl.lit(rule.name)) for rule in RULES)
    return pl.concat_str(named, separator=",", ignore_nulls=True).replace("", None)


# Rules about the whole job need `is_whole`: a GPU that cannot be judged may have done the work.
# A run that broke off does not show what the work needs.
_SHOWS_NEEDS = c("is_whole") & ~c("state").is_in(("FAILED", "OUT_OF_MEMORY", "NODE_FAIL")).fill_null(False)
_ONE_CARD = _SHOWS_NEEDS & (c("seen_gpus") - c("unused_gpus") == 1) & (c("cards") == c("seen_gpus"))
_USED_HOURS = c("measured_gpu_hours") - c("unused_hours")


def _never_used(_: Thresholds) -> pl.Expr:
    return pl.when(c("is_whole"), c("unused_gpus") == c("seen_gpus"), ~c("holds_memory")).then("unused_hours")


def _unused_gpus(_: Thresholds) -> pl.Expr:
    return pl.when(c("is_whole"), c("unused_gpus") > 0, c("unused_gpus") < c("seen_gpus")).then("unused_hours")


def _idle_edge(seconds: str) -> Callable[[Thresholds], pl.Expr]:
    def hours(limits: Thresholds) -> pl.Expr:
        least = pl.max_horizontal(limits.idle_edge_s, limits.idle_edge_pct / 100 * c("held_s"))
        return pl.when(c("is_whole"), c(seconds) >= least).then(c(seconds) * c("cards") / 3600)

    return hours


def _idle_middle(limits: Thresholds) -> pl.Expr:
    is_alone = pl.all_horizontal(c("starving_hours", "pause_hours").is_null()) & (c("holding_gpus") == 0)
    return pl.when(is_alone).then(_idle_edge("middle_s")(limits))


def _starved(limits: Thresholds) -> pl.Expr:
    """Bursts need not be regular. If they are, and the pauses have another explanation, that one stands."""
    unexplained = pl.all_horizontal(c("communication_hours", "pause_hours", "lag_hours").is_null())
    irregular = (c("between_bursts_pct") >= limits.starved_pct) & (c("between_bursts_s") >= limits.idle_edge_s)
    irregular &= c("holding_gpus") == 0
    return pl.coalesce("starving_hours", pl.when(unexplained & irregular).then("between_bursts_hours"))


def _would_share(limits: Thresholds) -> pl.Expr:
    """Busy time decides, because a card switches between processes for every kernel, however small."""
    busy, memory = c("working_busy_pct"), c("gpu_memory_peak_pct")
    is_light = (busy <= limits.light_busy_pct) & (memory <= limits.light_memory_pct)
    return pl.when(_ONE_CARD & is_light).then(_USED_HOURS * (1 - pl.max_horizontal(busy, memory) / 100))


def _slices_needed() -> pl.Expr:
    """By SM activity while busy, since a slice that is right for the mean would stretch every burst."""
    of_memory = FIT * pl.max_horizontal(c("gpu_memory_peak_pct"), c("working_bandwidth_pct"))
    is_known = c("gpu_memory_peak_pct").is_not_null()
    return pl.coalesce(
        pl.when(is_known, FIT * c("working_sm_pct") <= 100 * count / COMPUTE_SLICES, of_memory <= 100 * memory).then(
            count
        )
        for count, memory in _SLICES.items()
    )


def _would_fit_mig(limits: Thresholds) -> pl.Expr:
    applies = _ONE_CARD & c("gpu_model").str.contains(MIG_CARDS) & _would_share(limits).is_null()
    return pl.when(applies).then(_USED_HOURS * (1 - c("mig_slices_needed") / COMPUTE_SLICES))


def _smaller_card(limits: Thresholds) -> pl.Expr:
    """A job that works its card hard would be slower on a smaller one."""
    is_light = c("working_activity_pct") <= limits.light_busy_pct
    applies = _SHOWS_NEEDS & (c("unused_gpus") < c("seen_gpus")) & (c("cards") == c("seen_gpus")) & is_light
    return pl.when(applies).then(_USED_HOURS * (1 - c("smaller_card_mib") / c("gpu_memory_total_mib")))


def _long_limit(limits: Thresholds) -> pl.Expr:
    """A limit holds no GPU after the job's end, so no hours are at stake."""
    is_short = 100 * c("run_s") < limits.long_limit_pct * c("time_limit_s")
    is_far = c("time_limit_s") - c("run_s") >= limits.long_limit_s
    return pl.when(c("state") == "COMPLETED", is_short, is_far).then(0)


def _known(name: str) -> Callable[[Thresholds], pl.Expr]:
    return lambda _: pl.when(c(name) > 0).then(name)


RULES = (
    Rule(
        "never_used",
        "Never used the GPU",
        _never_used,
        evidence.never_used,
        "Check that the program was built for the GPU and finds it, or ask for none.",
    ),
    Rule(
        "unused_gpus",
        "Uses only some of its GPUs",
        _unused_gpus,
        evidence.unused_gpus,
        "Ask for only those that it uses, or start a process on each.",
    ),
    Rule(
        "idle_memory",
        "Holds memory while idle",
        _known("holding_hours"),
        evidence.idle_memory,
        "End the job when its work is done, and do steps that need no GPU in a job without one.",
    ),
    Rule(
        "idle_head",
        "Idle at the start",
        _idle_edge("head_s"),
        evidence.idle_head,
        "Download, unpack and compile beforehand, in a job without GPUs.",
    ),
    Rule(
        "idle_tail",
        "Idle at the end",
        _idle_edge("tail_s"),
        evidence.idle_tail,
        "End the job when the GPUs are done, and process the results in a job without them.",
    ),
    Rule(
        "idle_middle",
        "Idle for a long stretch",
        _idle_middle,
        evidence.idle_middle,
        "Split the job there, and run the step that needs no GPU in a job without one.",
    ),
    Rule(
        "few_sms",
        "Busy, but almost no SMs work",
        _known("thin_hours"),
        evidence.few_sms,
        "Give each kernel more to do, with larger batches or grids. A GPU that spins in a wait looks the same.",
    ),
    Rule(
        "starved",
        "Starved between bursts",
        _starved,
        evidence.starved,
        "Prepare the next input while the GPU works: more loader workers with CPUs for them, prefetching, local disks.",
    ),
    Rule(
        "communication_stall",
        "Stalls for communication",
        _known("communication_hours"),
        evidence.communication_stall,
        "Overlap transfers with compute, or move less and less often: pinned memory, streams, gradient accumulation.",
    ),
    Rule(
        "periodic_pause",
        "Pauses at regular intervals",
        _known("pause_hours"),
        evidence.periodic_pause,
        "If the pause is a checkpoint, logging or evaluation, do it less often or in the background.",
    ),
    Rule(
        "lagging_gpu",
        "One GPU holds the others up",
        _known("lag_hours"),
        evidence.lagging_gpu,
        "Share the work out evenly. If it is the same card in other jobs too, tell the cluster's operators.",
    ),
    Rule(
        "would_share",
        "Would fit a shared GPU",
        _would_share,
        evidence.would_share,
        "Run several such commands on one GPU at once, or ask for a shard or a MIG slice.",
    ),
    Rule(
        "would_fit_mig",
        "Would fit a MIG slice",
        _would_fit_mig,
        evidence.would_fit_mig,
        "Try a MIG slice, if the cluster has them, and compare the run time.",
    ),
    Rule(
        "smaller_card",
        "Would fit a smaller card",
        _smaller_card,
        evidence.smaller_card,
        "Try the smaller type, and leave the large cards to jobs that need their memory.",
    ),
    Rule(
        "long_limit",
        "Time limit far too long",
        _long_limit,
        evidence.long_limit,
        "Ask for less time. A job with a short limit fits gaps in the schedule, and starts sooner.",
        is_waste=False,
    ),
    Rule(
        "timed_out",
        "Timed out",
        lambda _: pl.when("timed_out").then(c("gpu_hours").fill_null(0)),
        evidence.timed_out,
        "Ask for more time, or save progress before the limit: --signal=B:USR1@300 gives five minutes' notice.",
        # Many jobs save their progress, and go on in the next.
        is_waste=False,
    ),
    Rule(
        "strands_gpus",
        "Strands the node's other GPUs",
        lambda _: pl.when(c("stranded_gpus") > 0).then(c("stranded_gpus") * c("run_s") / 3600),
        evidence.strands_gpus,
        "Ask for CPUs and memory in proportion to GPUs, or do the CPU work on a node without GPUs.",
    ),
)
WASTE = tuple(rule.name for rule in RULES if rule.is_waste)
