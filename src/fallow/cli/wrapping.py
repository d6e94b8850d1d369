"""For commands that wrap another, and must pass on its exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fallow.model.errors import FallowError


@contextmanager
def only_warning() -> Iterator[None]:
    """Even a closed terminal or a Ctrl-C in the summary must leave the command's exit status as it is."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            problem = error if isinstance(error, FallowError) else f"the summary failed: {error!r}"
            print(f"warning: {problem}", file=sys.stderr, flush=True)
