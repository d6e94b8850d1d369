"""fallow sql"""

from typing import Annotated

from typer import Argument

from fallow.cli.options import Format, FormatOption, Store


def sql(
    query: Annotated[str, Argument(metavar="QUERY", help="For example: SELECT user, count(*) FROM jobs GROUP BY user")],
    store: Store = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Query a store's tables: jobs, outages, usage, summaries, timeline, samples, host_samples, processes and gaps."""
    from fallow.api.store import query_store
    from fallow.cli.printing import print_frame

    print_frame(query_store(query, store=store), form)
