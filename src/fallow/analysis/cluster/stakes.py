"""Adding up the rules' findings over a cluster's runs."""

from collections.abc import Iterator, Sequence

import polars as pl

from fallow.analysis.findings.base import Offer, Rule
from fallow.analysis.findings.rules import RULES, column

c = pl.col


def stakes_by_user(facts: pl.DataFrame, rules: Sequence[type[Rule]]) -> Iterator[pl.DataFrame]:
    """`facts` has `in_period`, the share of each run that counts."""
    for rule in rules:
        hours = c(column(rule))
        found = facts.select("user", "in_period", hours).filter(hours > 0 if rule.is_waste else hours.is_not_null())
        sums = found.group_by("user", maintain_order=True).agg(jobs=pl.len(), hours=(hours * c("in_period")).sum())
        yield sums.with_columns(rule=pl.lit(rule.name))


def findings_table(stakes: pl.DataFrame, offers: list[Offer], hours: str) -> pl.DataFrame:
    """A row for each rule that was met, with the most at stake first. `hours` names that column."""
    rows = []
    for rule in RULES:
        sums = stakes.filter(rule=rule.name).select(pl.sum("jobs"), c("user").drop_nulls().n_unique(), pl.sum("hours"))
        jobs, users, at_stake = sums.row(0)
        rows += [(rule.name, rule.title, jobs, users or None, at_stake, rule.remedy_at(offers))] if jobs else []
    schema = {"rule": pl.String, "title": pl.String, "jobs": pl.Int64, "users": pl.Int64, hours: pl.Float64}
    found = pl.DataFrame(rows, {**schema, "remedy": pl.String}, orient="row")
    return found.sort(hours, descending=True, maintain_order=True)
