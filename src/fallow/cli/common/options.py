"""Options that mean the same in every command."""

from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TypedDict, TypeVar

from typer import Argument, Option

from fallow.config import load_settings
from fallow.model.errors import InputError
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.model.units import parse_duration, parse_mib, parse_moment, time_zone

# Each of these makes an option in one panel of the help.
_in_cluster = partial(Option, rich_help_panel="The cluster")
_in_slurm = partial(Option, rich_help_panel="The Slurm model")
_in_filter = partial(Option, rich_help_panel="Which jobs")
_in_reading = partial(Option, rich_help_panel="Reading files")
_in_workers = partial(Option, rich_help_panel="More machines")
T = TypeVar("T")


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


_SOURCES = "Job logs, stores, or - for standard input. Default: the configured store, else live sacct."
Sources = Annotated[list[str] | None, Argument(metavar="SOURCE", help=_SOURCES, show_default=False)]
FormatOption = Annotated[OutputFormat, Option("--format", case_sensitive=False, help="What to print.")]
Store = Annotated[Path | None, Option(metavar="DIR", help="The store. Default: the configured one.")]
Page = Annotated[Path, Option(metavar="FILE.html", help="The page to write.")]
Baseline = Annotated[
    str | None, Option(metavar="POLICY", help="The policy that stands in for today's scheduler. Default: slurm.")
]
Since = Annotated[str | None, _in_filter(metavar="TIME", help="From 2026-01-31, 2026-01-31T08:00, or 30d ago.")]
Until = Annotated[str | None, _in_filter(metavar="TIME", help="Up to this time, which is not included.")]
Timezone = Annotated[
    str | None, _in_reading(metavar="ZONE", help="The zone of times that carry none. Default: this machine's.")
]
Textbook = Annotated[bool, Option("--textbook", help="Also replay FCFS, EASY, conservative backfill and EASY++.")]
Anonymize = Annotated[bool, Option("--anonymize", help="Replace or leave out every name of the site's own.")]
ClusterName = Annotated[
    str | None, _in_filter(metavar="NAME", help="One of several clusters, or a name for a log that has none.")
]
_SlurmVersion = Annotated[
    str | None, _in_reading(metavar="24.11", help="Slurm's version, if the log or the configuration does not say.")
]
_Names = Annotated[list[str] | None, _in_filter(metavar="NAME", help="One or more, with commas.")]


def listed(values: list[str] | None) -> tuple[str, ...]:
    """The items of an option that may be repeated, and whose values may be lists with commas."""
    return tuple(item.strip() for value in values or [] for item in value.split(",") if item.strip())


def with_store(sources: list[str] | None, store: Path | None) -> list[str] | None:
    return [*(sources or ()), *([str(store)] if store else ())] or None


def seconds(text: str, flag: str) -> float:
    return _parsed(parse_duration, text, flag)


def mebibytes(text: str, flag: str) -> int:
    return _parsed(parse_mib, text, flag)


def percentage(text: str, flag: str) -> float:
    """`2` and `2%` are the same."""
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise InputError(f"{flag}: {text!r} is not a percentage such as 2 or 2%.") from error


def _parsed(parse: Callable[[str], T], text: str, flag: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from error


def moment(text: str | None, timezone: str | None) -> datetime | None:
    if not text:
        return None
    return parse_moment(text, time_zone(timezone or load_settings().timezone), now=datetime.now(UTC))


def chosen_jobs(
    since: Since = None,
    until: Until = None,
    user: _Names = None,
    account: _Names = None,
    partition: _Names = None,
    qos: _Names = None,
    cluster_name: ClusterName = None,
    timezone: Timezone = None,
) -> Filter:
    names = listed(user), listed(account), listed(partition), listed(qos)
    return Filter(moment(since, timezone), moment(until, timezone), *names, cluster_name)


def _slurm(
    slurm_config: Annotated[
        list[Path] | None,
        _in_slurm(
            metavar="FILE",
            help="slurm.conf, `scontrol show config` or `partitions`, or `sacctmgr -P show qos`, `assoc` or "
            "`reservation`, or an installed fallow.lua. May be repeated.",
        ),
    ] = None,
    slurm_version: _SlurmVersion = None,
    calibrate: Annotated[bool, _in_slurm(help="Infer the order, caps and capacity that are not given.")] = True,
) -> SlurmOptions:
    return SlurmOptions(tuple(slurm_config or ()), slurm_version, calibrate)


def _described_cluster(
    cluster: Annotated[
        Path | None, _in_cluster(metavar="FILE", help="TOML, slurm.conf or `scontrol show nodes` output.")
    ] = None,
    nodes: Annotated[int | None, _in_cluster(metavar="N", help="The number of identical nodes.")] = None,
    gpus_per_node: Annotated[int | None, _in_cluster(metavar="N", help="GPUs in each.")] = None,
    cpus_per_node: Annotated[int | None, _in_cluster(metavar="N", help="CPUs in each.")] = None,
) -> ClusterOptions:
    return ClusterOptions(cluster, nodes, gpus_per_node, cpus_per_node)


def _reading(
    columns: Annotated[
        list[str] | None, _in_reading(metavar="A,B,...", help="The columns of a file that has no header.")
    ] = None,
    mapped: Annotated[
        list[str] | None,
        _in_reading("--map", metavar="FIELD=COLUMN", help="The column for a field, as in submit=Queued."),
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, _in_reading(help="How to read a date such as 01/02/2026.")
    ] = None,
    timezone: Timezone = None,
    sampled_every: Annotated[
        str | None, _in_reading(metavar="DURATION", help="The interval of a GPU log that has no times. Default: 1s.")
    ] = None,
    slurm_version: _SlurmVersion = None,
) -> ReadOptions:
    pairs = [
        pair.partition("=")
        for value in mapped or []
        for pair in (value.split(",") if value.count("=") > 1 else [value])
    ]
    if malformed := [field for field, equals, _ in pairs if not equals]:
        raise InputError(f"--map takes FIELD=COLUMN, not {malformed[0]!r}.")
    mapping = {field.strip().lower(): column.strip() for field, _, column in pairs}
    every_s = None if sampled_every is None else seconds(sampled_every, "--sampled-every")
    return ReadOptions(
        listed(columns), mapping, timezone, date_order, sampled_every_s=every_s, slurm_version=slurm_version
    )


def _workers(
    scheduler: Annotated[str | None, _in_workers(metavar="ADDRESS", help="Work on this Dask cluster.")] = None,
    slurm_workers: Annotated[
        int | None, _in_workers(metavar="N", help="Work in this many Slurm jobs, through Dask.")
    ] = None,
) -> WorkerOptions:
    return WorkerOptions(scheduler, slurm_workers)


class InputArguments(TypedDict):
    """The arguments that the functions which study a whole cluster share."""

    sources: list[str] | None
    cluster: ClusterOptions
    slurm: SlurmOptions
    where: Filter
    reading: ReadOptions


def _inputs(
    sources: Sources = None,
    store: Store = None,
    *,
    described: ClusterOptions,
    slurm: SlurmOptions,
    where: Filter,
    reading: ReadOptions,
) -> InputArguments:
    return InputArguments(
        sources=with_store(sources, store), cluster=described, slurm=slurm, where=where, reading=reading
    )


def input_files(inputs: InputArguments) -> list[Path | str | None]:
    return [*(inputs["sources"] or ()), inputs["cluster"].file, *inputs["slurm"].files]


OPTION_GROUPS: dict[type, Callable[..., object]] = {
    InputArguments: _inputs,
    Filter: chosen_jobs,
    ClusterOptions: _described_cluster,
    SlurmOptions: _slurm,
    ReadOptions: _reading,
    WorkerOptions: _workers,
}
