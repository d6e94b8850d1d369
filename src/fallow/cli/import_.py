"""fallow import"""

import shlex
from functools import partial
from typing import Annotated

from typer import Argument, Option

from fallow.cli.common.options import FormatOption, OutputFormat, Store
from fallow.cli.common.printing import print_result
from fallow.model.errors import InputError
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SampleOptions, WorkerOptions
from fallow.model.units import counted

_SOURCES = "Job logs, other stores, GPU logs, recordings of `watch`, or a Prometheus URL. Default: live sacct."
_in_samples = partial(Option, rich_help_panel="Samples")


def import_(
    sources: Annotated[list[str] | None, Argument(metavar="SOURCE", help=_SOURCES, show_default=False)] = None,
    *,
    store: Store = None,
    node: Annotated[
        str | None, _in_samples(metavar="NAME", help="The node of a GPU log, or those to take: g[1-4].")
    ] = None,
    job: Annotated[str | None, _in_samples(metavar="ID", help="The job whose GPUs a GPU log shows.")] = None,
    form: FormatOption = OutputFormat.TABLE,
    described: ClusterOptions,
    where: Filter,
    reading: ReadOptions,
    workers: WorkerOptions,
) -> None:
    """Add history or samples to a store. Repeating it changes nothing."""
    from fallow.api.store import import_history
    from fallow.slurm.hostlist import expand_hosts

    try:
        samples = SampleOptions(expand_hosts(node or ""), job)
    except ValueError as error:
        raise InputError(f"--node: {error}.") from error
    result = import_history(
        sources or None, store=store, cluster=described, where=where, reading=reading, workers=workers, samples=samples
    )
    text = f"Read {counted(result.read, 'run')}: {result.new:,} new, {result.updated:,} updated."
    text = f"{text} {result.store} holds {result.total:,}.\n" if result.read or not result.samples_read else ""
    if result.samples_read:
        text += f"Read {counted(result.samples_read, 'GPU sample')}: {result.samples_new:,} new in {result.store}.\n"
    if result.import_id:
        text += f"To take it back: fallow imports --store {shlex.quote(result.store)} --remove {result.import_id}\n"
    print_result(result, form, text)
