"""fallow demo"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, OutputFormat, Page
from fallow.cli.report import publish


def demo(
    out: Page = Path("fallow-demo.html"),
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same cluster.")] = 1,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Write the report for a generated cluster of 320 GPUs."""
    from fallow.api.report import study_demo

    publish(study_demo(seed), out, form)
