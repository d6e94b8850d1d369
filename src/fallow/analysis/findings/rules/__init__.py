"""The rules, one in each file of this folder, and judging runs by all of them."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules

import polars as pl

from fallow.analysis.findings.base import Facts, Rule, c
from fallow.config import Thresholds

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
RULES = tuple(sorted(Rule.__subclasses__(), key=lambda rule: rule.order))
WASTE = tuple(rule.name for rule in RULES if rule.is_waste and not rule.counts_cores)
CORE_RULES = tuple(rule for rule in RULES if rule.counts_cores)
# Advice that takes a job as it is, and so is wrong for one whose GPUs are kept waiting.
OVERRULED = tuple(rule.name for rule in RULES if rule.silenced_by)


@dataclass(frozen=True)
class Finding:
    """One finding. The hours are the most that the remedy could free. Findings overlap, so never sum them."""

    rule: str
    title: str
    evidence: str
    remedy: str
    gpu_hours: float
    core_hours: float = 0.0


def with_verdicts(facts: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Adds a column `rule NAME` for each rule: the hours at stake, or null where it does not apply."""
    facts = facts.with_columns(fact.alias(name) for rule in RULES for name, fact in rule.extra_facts().items())
    facts = facts.with_columns(rule.hours(limits).cast(pl.Float64).alias(column(rule)) for rule in RULES)
    return facts.with_columns(
        pl.when(c(column(cause)).is_null() for cause in RULES if cause.name in rule.silenced_by).then(c(column(rule)))
        for rule in RULES
        if rule.silenced_by
    )


def with_stakes(facts: pl.DataFrame, exempt: Collection[str] = ()) -> pl.DataFrame:
    """Clears the `exempt` rules' verdicts, and adds the hours of each run's largest waste, of GPUs and of cores."""
    facts = facts.with_columns(pl.lit(None, pl.Float64).alias(column(rule)) for rule in RULES if rule.name in exempt)
    return facts.with_columns(
        at_stake_gpu_hours=pl.max_horizontal(column(rule) for rule in RULES if rule.name in WASTE),
        at_stake_core_hours=pl.max_horizontal(column(rule) for rule in CORE_RULES),
    )


def column(rule: type[Rule]) -> str:
    return f"rule {rule.name}"


def findings_of(facts: Facts) -> tuple[Finding, ...]:
    """The findings in one row of `with_verdicts`: causes before advice, and then those with most hours first."""
    found = []
    for rule in RULES:
        if (hours := facts[column(rule)]) is not None:
            evidence = rule(*(facts[name] for name in rule.__struct_fields__)).evidence()
            stakes = (0.0, hours) if rule.counts_cores else (hours, 0.0)
            found.append(Finding(rule.name, rule.title, evidence, rule.remedy_at(facts["offers"].split()), *stakes))
    return tuple(sorted(found, key=lambda one: (one.rule in OVERRULED, -one.gpu_hours, -one.core_hours)))


def rule_names() -> pl.Expr:
    """The names of the rules that apply to a run, joined by commas. Null if none does."""
    named = (pl.when(c(column(rule)).is_not_null()).then(pl.lit(rule.name)) for rule in RULES)
    return pl.concat_str(named, separator=",", ignore_nulls=True).replace("", None)
