"""fallow demo"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, OutputFormat, Page
from fallow.cli.common.printing import print_notices
from fallow.cli.report import publish
from fallow.model.notices import Notice


def demo(
    out: Page = Path("fallow-demo.html"),
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same cluster.")] = 1,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Also save its history as a new store, to try other commands on.")
    ] = None,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Write the report for a generated cluster of 320 GPUs."""
    from fallow.api.demo import save_demo
    from fallow.api.report import study_demo

    if save:
        save_demo(save, seed)
        print_notices(Notice("note", f"The history is saved. Try: fallow capacity {shlex.quote(str(save))}"))
    publish(study_demo(seed), out, form)
