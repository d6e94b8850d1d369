"""Prices for the terminal, as rows, and as a page to forward."""

import polars as pl

from fallow.pricing.advice import Pricing, Rate
from fallow.pricing.benchmark import Timing
from fallow.report.price import wording
from fallow.report.price.charts import forecast_charts
from fallow.report.render.figures import BANNERS, change, number
from fallow.report.render.page import render
from fallow.report.render.terminal import answer_lines, banner_lines, text_table, wrapped
from fallow.system.text import printable

_ENDS_SHOWN, _PERIODS_SHOWN = 6, 12


def rationale_page(pricing: Pricing) -> str:
    return render("price.html", pricing=pricing, prices=wording, banners=BANNERS, figures=forecast_charts(pricing))


def price_summary(pricing: Pricing) -> str:
    parts = banner_lines(pricing.traits)
    period = f" The period is {pricing.since:%Y-%m-%d} to {pricing.until:%Y-%m-%d} (UTC)." if pricing.since else ""
    parts.append(wrapped(f"One service unit (SU) is one core-hour.{period}") + "\n")
    parts += [wrapped(printable(text)) + "\n" for text in filter(None, [wording.ratios(pricing)])]
    for rate in pricing.rates:
        parts += ["\n".join(map(printable, answer_lines(wording.answer(rate, pricing)).split("\n"))), *_working(rate)]
    if pricing.sides:
        parts.append(f"How busy the hardware was  [{pricing.basis}]\n{text_table(wording.pool_rows(pricing))}")
    if earlier := wording.history_rows(pricing):
        parts.append(f"Earlier periods\n{text_table(earlier[:_PERIODS_SHOWN])}")
    if pricing.outlook:
        assumed = wrapped(wording.assumptions(pricing), "  ")
        parts.append(f"What would happen  [assumed]\n{assumed}\n{text_table(wording.outlook_rows(pricing))}")
    if bills := pricing.bills:
        tables = (
            _bills(t, kind) for t, kind in ((bills.by_account, "account"), (bills.by_user, "user")) if t is not None
        )
        parts += [f"Who pays, if nobody changes what they run\n{wrapped(wording.who_pays(pricing), '  ')}\n", *tables]
    if pricing.audit:
        flaws = (wrapped(printable(f"{flaw.partition}: {flaw.text}"), "  - ", "    ") + "\n" for flaw in pricing.audit)
        parts.append(f"Flaws in today's weights\n{''.join(flaws)}")
    if pricing.lines:
        lines = "".join(f"  {printable(line)}\n" for line in pricing.lines)
        parts.append(f"For Slurm\n{lines}{wrapped(printable(wording.how_to_apply(pricing)), '  ')}\n")
    return "\n".join(parts)


def timing_summary(timing: Timing) -> str:
    low, high = map(wording.su, timing.su_per_gpu_hour_range)
    rate = wording.su(timing.su_per_gpu_hour)
    return (
        f"{rate} SU per GPU-hour  [measured]\n"
        f"  {timing.cpu_run_s:.2f} s on {timing.cores} cores, over {timing.gpu_run_s:.2f} s on {timing.gpus} GPU"
        f"{'s' * (timing.gpus > 1)}, as medians of {timing.repeats}. Single runs give {low} to {high}.\n"
        f"  Go on with: fallow price --speedup {timing.su_per_gpu_hour:g}\n"
    )


def bill_rows(pricing: Pricing) -> pl.DataFrame | None:
    tables = {"account": pricing.bills.by_account, "user": pricing.bills.by_user} if pricing.bills else {}
    rows = [table.select(pl.lit(kind).alias("kind"), pl.all()) for kind, table in tables.items() if table is not None]
    return pl.concat(rows, how="diagonal") if rows else None


def rate_rows(pricing: Pricing) -> pl.DataFrame:
    names = ("gpu_type", "su_per_gpu_hour", "current_su_per_gpu_hour", "su_per_shard_hour", "su_per_mig_slice_hour")
    return pl.DataFrame([{name: getattr(rate, name) for name in names} for rate in pricing.rates])


def _working(rate: Rate) -> list[str]:
    parts = []
    if first := rate.first_rate:
        rows = [(line.label, wording.about(line.su_per_gpu_hour)) for line in first.working]
        if rate.chosen_by == "first_rate":
            parts += [_figures("The working", rows), _figures("Beside it", wording.beside(first))]
        else:
            unadjusted = first.unadjusted.label, wording.about(first.unadjusted.su_per_gpu_hour)
            parts.append(_figures("Beside it", [unadjusted, *wording.beside(first)[:2]]))
    return parts + [wrapped(printable(wording.parts_of_a_gpu(rate)), "  ") + "\n"] * bool(rate.su_per_gpu_hour)


def _figures(heading: str, rows: list[tuple[str, str]]) -> str:
    return f"  {heading}\n" + "".join(wrapped(label, f"  {value:>8}  ", " " * 12) + "\n" for label, value in rows)


def _bills(table: pl.DataFrame, kind: str) -> str:
    """A table of the largest rises and falls in bills, and of those whose budgets would run out first."""
    nth, shown = pl.int_range(pl.len()), table
    if table.height > 2 * _ENDS_SHOWN:
        soonest = pl.col("proposed_runs_out").rank("ordinal") <= _ENDS_SHOWN if "budget_su" in table else pl.lit(False)
        shown = table.filter((nth < _ENDS_SHOWN) | (nth >= pl.len() - _ENDS_SHOWN) | soonest)
    rows = []
    for row in shown.iter_rows(named=True):
        cells = {kind: row["name"] or "(none)", "today": number(row["current_su"])}
        cells |= {"proposed": number(row["proposed_su"]), "change": change(row["change_pct"])}
        for label, when in (("runs out as is", "current"), ("as proposed", "proposed")) if "budget_su" in row else ():
            cells[label] = f"{moment:%Y-%m-%d}" if (moment := row[f"{when}_runs_out"]) else "–"
        rows.append(cells)
    more = f"  ... and {table.height - shown.height:,} more: see --bills\n" * (shown.height < table.height)
    return text_table(rows) + more
