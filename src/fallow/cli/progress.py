"""Progress on standard error: one rewritten line on a terminal, and a line now and then in a log."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fallow.model.progress import listening


class _Line:
    def __init__(self) -> None:
        self.on_terminal = False
        self.began = self.due = 0.0
        self.shown = False

    def start(self) -> None:
        self.on_terminal = sys.stderr.isatty()
        self.began = time.monotonic()
        self.due = self.began + (0.3 if self.on_terminal else 5)

    def show(self, task: str, fraction: float | None) -> None:
        if (now := time.monotonic()) < self.due:
            return
        # Work that takes days must not flood its log.
        self.due = now + (0.1 if self.on_terminal else min(600, max(5, (now - self.began) / 10)))
        text = "".join(filter(str.isprintable, f"{task}..." if fraction is None else f"{task}: {fraction:.0%}"))
        if self.on_terminal:
            sys.stderr.write(f"\r\x1b[K{text[1 - shutil.get_terminal_size().columns :]}")
            self.shown = True
        else:
            sys.stderr.write(f"{text}\n")
        sys.stderr.flush()

    def clear(self) -> None:
        if self.shown:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
            self.shown = False


_line = _Line()
clear_progress = _line.clear


@contextmanager
def showing_progress() -> Iterator[None]:
    _line.start()
    try:
        with listening(_line.show):
            yield
    finally:
        _line.clear()
