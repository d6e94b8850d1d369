"""fallow imports"""

from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, OutputFormat, Store
from fallow.cli.common.printing import print_frame, print_result
from fallow.model.units import counted


def imports(
    store: Store = None,
    remove: Annotated[str | None, Option(metavar="ID", help="Take this import back out of the store.")] = None,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """List a store's imports, or take a mistaken one back."""
    from fallow.api.store import list_imports, remove_import

    if remove is None:
        print_frame(list_imports(store), form)
        return
    result = remove_import(remove, store=store)
    gone = f"{counted(result.removed, 'run')} and {counted(result.samples_removed, 'GPU sample')}"
    print_result(result, form, f"Removed {gone}. {result.store} holds {counted(result.total, 'run')}.\n")
