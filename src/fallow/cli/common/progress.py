"""Progress on standard error: one rewritten line on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fallow.model.progress import listening

if TYPE_CHECKING:
    from rich.live import Live

_live: "Live | None" = None


@contextmanager
def showing_progress() -> Iterator[None]:
    on_terminal, began = sys.stderr.isatty(), time.monotonic()
    due = began + (0.3 if on_terminal else 5)

    def show(task: str, fraction: float | None) -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        # Work that takes days must not flood its log.
        due = now + (0.1 if on_terminal else min(600, max(5, (now - began) / 10)))
        text = "".join(filter(str.isprintable, f"{task}..." if fraction is None else f"{task}: {fraction:.0%}"))
        _draw(text) if on_terminal else print(text, file=sys.stderr, flush=True)

    try:
        with listening(show):
            yield
    finally:
        clear_progress()


def clear_progress() -> None:
    if _live:
        _live.stop()


def _draw(text: str) -> None:
    from rich.console import Console
    from rich.live import Live

    global _live
    if not (_live and _live.is_started):
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        _live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        _live.start()
        # Rich hides the cursor, and a killed command could not show it again.
        console.show_cursor()
    _live.update(text[1 - _live.console.width :], refresh=True)
