"""fallow import"""

from typing import Annotated

from typer import Argument

from fallow.cli.options import Format, FormatOption, Store
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.units import counted


def import_(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE", help="Job logs or other stores. Default: live sacct.", show_default=False),
    ] = None,
    *,
    store: Store = None,
    form: FormatOption = Format.TABLE,
    described: ClusterOptions,
    where: Filter,
    reading: ReadOptions,
) -> None:
    """Add history to a store. Repeating it changes nothing."""
    from fallow.api.store import import_history
    from fallow.cli.printing import print_notices, print_record
    from fallow.report.output import as_record

    result = import_history(sources or None, store=store, cluster=described, where=where, reading=reading)
    print_notices(result.notices)
    text = f"Read {counted(result.read, 'run')}: {result.new:,} new, {result.updated:,} updated."
    print_record(as_record(result), form, f"{text} {result.store} holds {result.total:,}.\n")
