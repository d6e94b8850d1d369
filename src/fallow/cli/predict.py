"""fallow predict"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, OutputFormat, Sources, Store, with_store
from fallow.cli.common.printing import print_result
from fallow.model.options import Filter, ReadOptions
from fallow.model.units import counted


def predict(
    sources: Sources = None,
    *,
    store: Store = None,
    out: Annotated[Path, Option(metavar="FILE", help="The table to write.")] = Path("fallow-table.tsv"),
    form: FormatOption = OutputFormat.TABLE,
    where: Filter,
    reading: ReadOptions,
) -> None:
    """Refresh the run-time table that the submit module reads."""
    from fallow.api.predict import predict_run_times

    result = predict_run_times(with_store(sources, store), out=out, where=where, reading=reading)
    text = f"Wrote {counted(result.rows, 'row')} to {out}, from jobs up to {result.as_of:%Y-%m-%d %H:%M} UTC.\n"
    print_result(result, form, text, quiet=True)
