"""fallow sql"""

from typing import Annotated

from typer import Argument

from fallow.cli.common.options import FormatOption, OutputFormat, Store
from fallow.cli.common.printing import print_frame, print_notices


def sql(
    query: Annotated[str, Argument(metavar="QUERY", help="For example: SELECT user, count(*) FROM jobs GROUP BY user")],
    store: Store = None,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Query a store's jobs, outages, usage_by_user and the like, and its tables of measurements."""
    from fallow.api.query import query_store

    print_frame(query_store(query, store=store, on_notice=print_notices), form)
