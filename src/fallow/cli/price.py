"""fallow price, and fallow price measure"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from fallow.cli.common.by_type import by_type, number, typed_items
from fallow.cli.common.options import (
    Anonymize,
    FormatOption,
    InputArguments,
    OutputFormat,
    input_files,
    percentage,
)
from fallow.cli.common.printing import print_notices, print_record, print_result
from fallow.model.errors import InputError
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.pricing.options import Speedup

_in_first_rate = partial(Option, rich_help_panel="A first rate")
_in_step = partial(Option, rich_help_panel="The next step")
_in_bills = partial(Option, rich_help_panel="Who pays")


def _typed(text: str, unit: str, option: Callable[..., object] = _in_first_rate) -> object:
    return option(metavar=f"[TYPE=]{unit}", help=f"{text} May be repeated.")


def price(
    *,
    speedup: Annotated[
        list[str] | None, _typed("One GPU over one core. With @, an application's share of the GPU-hours.", "N[@SHARE]")
    ] = None,
    against: Annotated[Literal["core", "node"], _in_first_rate(help="What speed-ups are measured against.")] = "core",
    cores: Annotated[int | None, _in_first_rate(metavar="N", help="The cores that they are measured against.")] = None,
    scarcity_pct: Annotated[str, _in_first_rate(metavar="PERCENT", help="A surcharge for scarcity.")] = "0",
    adoption_pct: Annotated[str, _in_first_rate(metavar="PERCENT", help="A discount for slow adoption.")] = "0",
    gpu_cost: Annotated[list[str] | None, _typed("A GPU's purchase price, with its part of the node.", "PRICE")] = None,
    core_cost: Annotated[float | None, _in_first_rate(metavar="PRICE", help="The same for a core.")] = None,
    gpu_watts: Annotated[list[str] | None, _typed("A GPU's power, with its part of the node.", "W")] = None,
    core_watts: Annotated[float | None, _in_first_rate(metavar="W", help="The same for a core.")] = None,
    rate: Annotated[
        list[str] | None, _typed("The rate in force. Default: from Slurm's weights.", "SU", _in_step)
    ] = None,
    min_rate: Annotated[list[str] | None, _typed("The floor. Default: 1, as much as a core.", "SU", _in_step)] = None,
    max_rate: Annotated[list[str] | None, _typed("The ceiling. Default: 1000.", "SU", _in_step)] = None,
    ledger: Annotated[
        Path | None, _in_step(metavar="FILE.json", help="Learn from its periods, and add this one.")
    ] = None,
    budgets: Annotated[
        Path | None, _in_bills(metavar="FILE.csv", help="With the columns account and budget_su.")
    ] = None,
    revenue_neutral: Annotated[
        bool, _in_bills("--revenue-neutral", help="Scale all charges to bill today's total.")
    ] = False,
    bills: Annotated[Path | None, _in_bills(metavar="FILE.csv", help="Write every account's and user's bill.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with the reasons, to forward.")
    ] = None,
    anonymize: Anonymize = False,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
) -> None:
    """Say what a GPU-hour should cost, how to set that in Slurm, and who would pay more or less."""
    from fallow.api.price import price_gpus, write_rationale
    from fallow.pricing.options import PriceOptions
    from fallow.report.price.rates import bill_rows, price_summary, rate_rows
    from fallow.report.render.output import frame_csv

    outputs = [path for path in (ledger, bills, out) if path]
    for nth, path in enumerate(outputs):
        check_writable(path, [*input_files(inputs), budgets, *outputs[:nth]])
    if against == "node" and cores is None:
        raise InputError("--against node needs --cores, the number of cores in the node that was measured.")
    options = PriceOptions(
        speedups=tuple(_speedup(text, 1 if cores is None else cores) for text in typed_items(speedup)),
        rates=by_type(rate, "--rate"),
        scarcity_pct=percentage(scarcity_pct, "--scarcity-pct"),
        adoption_pct=percentage(adoption_pct, "--adoption-pct"),
        gpu_costs=by_type(gpu_cost, "--gpu-cost"),
        gpu_watts=by_type(gpu_watts, "--gpu-watts"),
        core_cost=core_cost,
        core_watts=core_watts,
        budgets=budgets,
        ledger=ledger,
        revenue_neutral=revenue_neutral,
        min_rates=by_type(min_rate, "--min-rate"),
        max_rates=by_type(max_rate, "--max-rate"),
    )
    result = price_gpus(**inputs, options=options, anonymize=anonymize)
    print_notices(*result.notices)
    rows = bill_rows(result)
    if bills:
        if rows is None:
            raise InputError("--bills needs a rate, and a history that names accounts or users.")
        write_text(bills, frame_csv(rows))
    if out:
        write_rationale(result, out)
    text = price_summary(result) + (f"\nThe rationale is in {out}\n" if out else "")
    print_record(result, form, text, rate_rows(result) if rows is None else rows)


def measure(
    *,
    cpu: Annotated[str, Option(metavar="COMMAND", help="The benchmark on CPUs, as a shell command.")],
    cores: Annotated[int, Option(metavar="N", help="The cores that it uses.")],
    gpu: Annotated[str, Option(metavar="COMMAND", help="The same work on GPUs.")],
    gpus: Annotated[int, Option(metavar="N", help="The GPUs that it uses.")] = 1,
    repeats: Annotated[int, Option(metavar="N", help="Runs of each.")] = 3,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Time your own benchmark on CPUs and on GPUs, for a first rate."""
    from fallow.pricing.benchmark import time_benchmark
    from fallow.report.price.rates import timing_summary

    timing = time_benchmark(cpu, gpu, cores=cores, gpus=gpus, repeats=repeats)
    print_result(timing, form, timing_summary(timing))


def _speedup(text: str, cores: int) -> "Speedup":
    from fallow.pricing.options import Speedup

    gpu_type, _, value = text.rpartition("=")
    times, at, share = value.partition("@")
    weight = number(share.removesuffix("%"), "--speedup") if at else 1
    return Speedup(number(times.rstrip("x×") or times, "--speedup"), gpu_type.strip(), weight, cores)
