"""Watching a block of the caller's own Python program."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fallow.api.watch import Watch, WatchOptions
from fallow.model.errors import FallowError, InputError
from fallow.model.samples.records import Phase
from fallow.monitor.watch.sidecar import Sidecar
from fallow.system.files import write_text
from fallow.system.shell import storable

if TYPE_CHECKING:
    from fallow.analysis.job.watched import Watched

_LONGEST_NAME = 200


class WatchedBlock:
    """What `watch` yields. After the block, printing it or showing it in a notebook gives the summary."""

    def __init__(self, watching: Watch, sidecar: Sidecar) -> None:
        self._watching, self._sidecar = watching, sidecar
        self._result: Watched | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name a stretch of the block. Phases may nest, and those of one name are added up."""
        if self._sidecar.has_stopped:
            raise InputError("a phase must lie inside `with fallow.watch()`, and that block has ended.")
        start_ns = time.monotonic_ns()
        try:
            yield
        finally:
            self._sidecar.add(Phase(storable(str(name))[:_LONGEST_NAME], start_ns, time.monotonic_ns()))

    @property
    def result(self) -> "Watched":
        if not self._sidecar.has_stopped:
            raise FallowError("there is no result before the block `with fallow.watch()` has ended.")
        self._result = self._result or self._watching.summarise()
        assert self._result
        return self._result

    def write_page(self, out: Path | str) -> None:
        """Write the page with timelines, as `fallow watch --out` does."""
        from fallow.report.job.watched import watched_page

        write_text(out, watched_page(self.result))

    def __repr__(self) -> str:
        if not self._sidecar.has_stopped:
            return "<fallow.watch: still recording>"
        from fallow.report.job.watched import watched_summary

        notices = "".join(f"\n{notice.level}: {notice}" for notice in self.result.notices)
        return watched_summary(self.result).strip("\n") + notices

    def _repr_html_(self) -> str | None:
        from fallow.report.job.watched import watched_fragment

        return watched_fragment(self.result) if self._sidecar.has_stopped else None


@contextmanager
def watch(*, record: Path | str | None = None, stacks: bool = True) -> Iterator[WatchedBlock]:
    """Sample this process, its workers and their GPUs during the block. `record` keeps every sample in that file."""
    watching = Watch(WatchOptions(Path(record) if record else None, alone=True, stacks=stacks), os.environb)
    with watching.of_this_process() as sidecar:
        yield WatchedBlock(watching, sidecar)
