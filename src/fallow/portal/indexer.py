"""Keeping the index up to date, in a process of low priority, and loading its new parts."""

import shutil
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from fallow.config import Thresholds
from fallow.model.jobs.coverage import union
from fallow.model.units import DAY
from fallow.portal.catalogue import Catalogue
from fallow.portal.child import ONE_THREAD, Child, Limits
from fallow.portal.index.building import update_index
from fallow.portal.index.outline import Outline, history_stamp, read_outlines
from fallow.portal.index.survey import name_for
from fallow.portal.recent import Recent

# Between imports it rests this many times as long as its last round took, and so uses a tenth of a core.
_REST, _LEAST_REST_S = 9, 5


class Indexer:
    """`stamp` names the state of the store's history that `outlines` are of."""

    def __init__(self, store: Path, cache: Path, thresholds: Thresholds, memory_mib: float) -> None:
        self._store, self._cache, self._thresholds = store, cache, thresholds
        self._child, self._limits = Child(19, ONE_THREAD), Limits(DAY, memory_mib)
        self.outlines, self.catalogues, self.done_pct = dict[str, Outline](), dict[str, Catalogue](), 0.0
        self.stamp, self._tried_stamp, self._due = "", "", 0.0
        self.failure: Exception | None = None

    def read_outlines(self) -> None:
        if (stamp := self._stamp_now()) != self.stamp:
            # Only a store that is not sorted by cluster and month needs this folder.
            work = partial(read_outlines, self._store, self._cache / f"{stamp}.months")
            self.outlines, self.stamp = self._child.call(work, self._limits), stamp

    def update(self, recent: Mapping[str, Recent]) -> bool:
        """Makes a round if one is due, and says whether it did. A failure is raised until a round succeeds."""
        began, stamp = time.monotonic(), self._stamp_now()
        if is_due := stamp != self._tried_stamp or began >= self._due:
            self._tried_stamp = stamp
            try:
                self.read_outlines()
                self._index(recent)
                self.failure = None
            except Exception as error:
                self.failure = error
            self._due = time.monotonic() + max(_LEAST_REST_S, _REST * (time.monotonic() - began))
        if self.failure:
            raise self.failure.with_traceback(None) if not is_due else self.failure
        return is_due

    def close(self) -> None:
        self._child.close()

    def _stamp_now(self) -> str:
        return name_for(history_stamp(self._store))

    def _index(self, recent: Mapping[str, Recent]) -> None:
        before, jobs = self.catalogues, {name: own.jobs for name, own in recent.items()}
        work = partial(update_index, self.outlines, jobs, self._cache, self._thresholds)
        indexes, catalogues = self._child.call(work, self._limits, self._note_progress), {}
        for name, index in indexes.items():
            spans = [*index.outline.covers, recent.get(name, Recent()).span]
            loaded = before[name].parts if name in before else ()
            catalogues[name] = Catalogue.of(index, loaded, union(filter(None, spans), estimated=False))
        self.catalogues = catalogues
        # A request may still be reading the files of the round before.
        used = {self.stamp, *(name for own in (*before.values(), *catalogues.values()) for name in own.index.files)}
        for path in self._cache.glob("[0-9a-f]" * 24 + ".*"):
            if path.stem not in used:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def _note_progress(self, _: str, fraction: float | None) -> None:
        self.done_pct = 100 * (fraction or 0)
