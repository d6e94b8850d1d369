"""An account's statement: one page that shows only that account and its children."""

from collections.abc import Iterator, Sequence

import polars as pl

from fallow.analysis.usage.result import Usage
from fallow.analysis.usage.totals import WORST_JOBS, usage_table
from fallow.report.render.figures import BANNERS
from fallow.report.render.page import render
from fallow.report.usage.table import dates

# More rows than this would not fit one printed page.
_MOST_ROWS = 8
c = pl.col


def statement_pages(usage: Usage) -> Iterator[tuple[str, str]]:
    """Each account's name and page. An account with children has one that covers them too."""
    for account, members in covered_accounts(usage).items():
        groups = ["account", "user"] if len(members) > 1 else ["user"]
        yield account, statement_page(usage, account, c("account").is_in(members), groups)


def statement_page(usage: Usage, name: str, chosen: pl.Expr, groups: Sequence[str]) -> str:
    """The statement for the `chosen` rows, with a table for each of the keys in `groups`."""
    own, periods = usage.totals.rows.filter(chosen), usage.periods
    return render(
        "statement.html",
        name=name,
        usage=usage,
        basis="generated" if "generated" in usage.traits else "measured",
        banners=[BANNERS[trait] for trait in sorted(usage.traits)],
        period=usage.totals.span and dates(usage.totals.span, usage.periods.zone),
        missing_s=periods.missing_s,
        previous=periods.previous and dates(periods.previous, usage.periods.zone),
        total=usage_table(own, None, periods).row(0, named=True),
        parts=[(key.capitalize(), _top(own, key, usage)) for key in groups],
        worst=usage.totals.worst_jobs.filter(chosen).head(WORST_JOBS).to_dicts(),
        is_doubtful=any(notice.level == "warning" for notice in usage.notices),
    )


def covered_accounts(usage: Usage) -> dict[str, list[str]]:
    """Each account that was used or has a child that was, with those that it covers. Slurm's root would be all."""
    covered: dict[str, list[str]] = {}
    for used in usage.totals.rows.filter("is_current")["account"].drop_nulls().unique().sort():
        upwards = [used]
        while (parent := usage.parents.get(upwards[-1])) and parent not in upwards:
            upwards.append(parent)
        # Above the highest chosen account, the other children's jobs were left out.
        while usage.filter.accounts and upwards[1:] and upwards[-1] not in usage.filter.accounts:
            upwards.pop()
        for account in upwards:
            if account == used or account != "root":
                covered.setdefault(account, []).append(used)
    return covered


def _top(rows: pl.DataFrame, key: str, usage: Usage) -> list[dict[str, object]]:
    """The largest groups, and one row for the rest."""
    current = rows.filter("is_current")
    sizes = (
        current.group_by(key).agg(pl.sum("gpu_hours", "cpu_hours")).sort("gpu_hours", "cpu_hours", key, descending=True)
    )
    names = sizes[key].to_list()
    rest = names[_MOST_ROWS - 1 :] if len(names) > _MOST_ROWS else []
    parts = [(name, current.filter(c(key).eq_missing(name))) for name in names[: len(names) - len(rest)]]
    parts += [(f"{len(rest)} others", current.filter(c(key).is_in(rest, nulls_equal=True)))] if rest else []
    return [usage_table(own, None, usage.periods).row(0, named=True) | {"name": name} for name, own in parts]
