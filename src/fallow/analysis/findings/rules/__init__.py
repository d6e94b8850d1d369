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
WASTE = tuple(rule.name for rule in RULES if rule.is_waste)


@dataclass(frozen=True)
class Finding:
    """One finding. `gpu_hours` is the most that the remedy could free. Findings overlap, so never sum their hours."""

    rule: str
    title: str
    evidence: str
    remedy: str
    gpu_hours: float


def with_verdicts(facts: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Adds a column `rule NAME` for each rule: the GPU-hours at stake, or null where it does not apply."""
    facts = facts.with_columns(fact.alias(name) for rule in RULES for name, fact in rule.extra_facts().items())
    facts = facts.with_columns(rule.gpu_hours(limits).cast(pl.Float64).alias(column(rule)) for rule in RULES)
    return facts.with_columns(
        pl.when(c(column(cause)).is_null() for cause in RULES if cause.name in rule.silenced_by).then(c(column(rule)))
        for rule in RULES
        if rule.silenced_by
    )


def with_stakes(facts: pl.DataFrame, exempt: Collection[str] = ()) -> pl.DataFrame:
    """Clears the `exempt` rules' verdicts, and adds `at_stake_gpu_hours`: the hours of each run's largest waste."""
    facts = facts.with_columns(pl.lit(None, pl.Float64).alias(column(rule)) for rule in RULES if rule.name in exempt)
    return facts.with_columns(at_stake_gpu_hours=pl.max_horizontal(column(rule) for rule in RULES if rule.is_waste))


def column(rule: type[Rule]) -> str:
    return f"rule {rule.name}"


def findings_of(facts: Facts) -> tuple[Finding, ...]:
    """The findings in one row of `with_verdicts`, those with most hours first."""
    found = []
    for rule in RULES:
        if (hours := facts[column(rule)]) is not None:
            evidence = rule(*(facts[name] for name in rule.__struct_fields__)).evidence()
            found.append(Finding(rule.name, rule.title, evidence, rule.remedy_at(facts["offers"].split()), hours))
    return tuple(sorted(found, key=lambda finding: -finding.gpu_hours))


def rule_names() -> pl.Expr:
    """The names of the rules that apply to a run, joined by commas. Null if none does."""
    named = (pl.when(c(column(rule)).is_not_null()).then(pl.lit(rule.name)) for rule in RULES)
    return pl.concat_str(named, separator=",", ignore_nulls=True).replace("", None)
