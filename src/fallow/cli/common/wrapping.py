"""For commands that run others: their options, and passing on an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.model.errors import FallowError

Summary = Annotated[Path | None, Option(metavar="FILE.json", help="Also write the results as JSON.")]
Quiet = Annotated[bool, Option("--quiet", help="Print only warnings.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Also run those again that failed before.")]


@contextmanager
def only_warning() -> Iterator[None]:
    """Turn any error, even a closed terminal or Ctrl-C, into a warning, to keep the command's exit status."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            problem = error if isinstance(error, FallowError) else f"the summary failed: {error!r}"
            print(f"warning: {problem}", file=sys.stderr, flush=True)
