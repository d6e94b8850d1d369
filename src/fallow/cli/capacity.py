"""fallow capacity"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fallow.cli.common.by_type import by_type, number
from fallow.cli.common.options import (
    Anonymize,
    FormatOption,
    InputArguments,
    OutputFormat,
    Page,
    input_files,
    listed,
    mebibytes,
    percentage,
    seconds,
)
from fallow.cli.common.printing import print_result
from fallow.model.errors import InputError
from fallow.model.options import WorkerOptions
from fallow.system.files import check_writable

if TYPE_CHECKING:
    from fallow.capacity.options import NewType

_in_goal = partial(Option, rich_help_panel="The goal")
_in_hardware = partial(Option, rich_help_panel="The hardware")
_Texts = list[str] | None
_NEW_TYPE = "b200,speedup=2,like=h100,per-node=8"


def _typed(text: str, unit: str) -> object:
    return _in_hardware(metavar=f"[TYPE=]{unit}", help=f"{text} May be repeated.")


def capacity(
    *,
    out: Page = Path("fallow-capacity.html"),
    target_wait: Annotated[str, _in_goal(metavar="DURATION", help="The mean wait for each type's jobs.")] = "1h",
    growth_pct: Annotated[str, _in_goal(metavar="PERCENT", help="How much demand grows in a year.")] = "0",
    years: Annotated[float, _in_goal(metavar="N", help="How far ahead to plan.")] = 1,
    new_type: Annotated[
        _Texts, _in_hardware(metavar="NAME,speedup=N", help=f"A type that the site lacks, as in {_NEW_TYPE}.")
    ] = None,
    retire: Annotated[
        _Texts, _in_hardware(metavar="OLD[=NEW]", help="Take a type out. Its jobs go to NEW, or the fastest.")
    ] = None,
    gpu_cost: Annotated[_Texts, _typed("A GPU's purchase price, with its part of the node.", "PRICE")] = None,
    gpu_watts: Annotated[_Texts, _typed("A GPU's power, with its part of the node.", "W")] = None,
    gpu_memory: Annotated[_Texts, _typed("A GPU's memory, as in b200=180G.", "SIZE")] = None,
    slowdown: Annotated[_Texts, _typed("How many times as long other types' jobs run on this one.", "N")] = None,
    anonymize: Anonymize = False,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
    workers: WorkerOptions,
) -> None:
    """Say whether to buy GPUs, which type, how many and by when, on one page."""
    from fallow.api.capacity import plan_capacity, write_capacity
    from fallow.capacity.options import CapacityOptions
    from fallow.report.capacity.page import capacity_summary, type_frame

    check_writable(out, input_files(inputs))
    options = CapacityOptions(
        target_wait_s=seconds(target_wait, "--target-wait"),
        growth_pct=percentage(growth_pct, "--growth-pct"),
        years=years,
        new_types=tuple(map(_new_type, new_type or ())),
        retire={old.strip(): new.strip() or None for old, _, new in (item.partition("=") for item in listed(retire))},
        gpu_costs=by_type(gpu_cost, "--gpu-cost"),
        gpu_watts=by_type(gpu_watts, "--gpu-watts"),
        gpu_memory_mib=by_type(gpu_memory, "--gpu-memory", mebibytes),
        slowdowns=by_type(slowdown, "--slowdown"),
    )
    result = plan_capacity(**inputs, options=options, anonymize=anonymize, workers=workers)
    write_capacity(result, out)
    print_result(result, form, f"{capacity_summary(result)}\nThe page is {out}\n", type_frame(result), quiet=True)


def _new_type(text: str) -> "NewType":
    from fallow.capacity.options import NewType

    name, *items = text.split(",")
    values = {key.strip().lower(): value.strip() for key, _, value in (item.partition("=") for item in items)}
    per_node = values.get("per-node")
    if "=" in name or "speedup" not in values or values.keys() - {"speedup", "like", "per-node"}:
        raise InputError(
            f"--new-type takes a name and a speedup, and may take like and per-node, as in {_NEW_TYPE}. Give its "
            "price, power and memory with --gpu-cost, --gpu-watts and --gpu-memory."
        )
    if per_node is not None and not per_node.isdecimal():
        raise InputError(f"--new-type: per-node is a whole number of GPUs, not {per_node!r}.")
    speedup = number(values["speedup"].removesuffix("x"), "--new-type")
    return NewType(name, speedup, values.get("like"), None if per_node is None else int(per_node[:9]))
