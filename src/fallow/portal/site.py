"""The store, Slurm and Prometheus as the portal last saw them. Threads keep each fresh, so no request asks them."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fallow.config import Settings
from fallow.model.errors import FallowError
from fallow.model.jobs.coverage import union
from fallow.model.notices import Notice
from fallow.model.samples.node_state import PUBLISH_EVERY_S, NodeState
from fallow.model.units import DAY, parse_duration, parse_mib
from fallow.portal.catalogue import Catalogue
from fallow.portal.child import Child, Limits
from fallow.portal.errors import BusyError
from fallow.portal.index.building import update_index
from fallow.portal.index.outline import Outline, history_stamp, read_outlines
from fallow.portal.present import Present
from fallow.portal.recent import Recent
from fallow.portal.studies import warm_up
from fallow.portal.tasks import Tasks
from fallow.portal.viewers import ASK_EVERY_S, Roles
from fallow.portal.workers import Workers
from fallow.present.cluster import ASK_SLURM_EVERY_S, ClusterView, SlurmNow, ask_slurm_now
from fallow.present.prometheus import ScrapedGpus
from fallow.present.slurm import ask_cluster_name
from fallow.present.snapshot import Snapshot
from fallow.slurm.commands import installed
from fallow.store.clusters import state_folders

# For so long after the start, a request waits for the index, and is then told to come back.
_FIRST_WAIT_S = 30
_LOOK_EVERY_S, _INDEX_EVERY_S = 2, 5
# Work that is repeated rests this many times as long as it took.
_REST = 9
_log = logging.getLogger("fallow.portal")


class Site:
    """`look`, if given, replaces Slurm and the monitors. `cache` is a folder that only this user can open."""

    def __init__(
        self,
        store: Path,
        cache: Path,
        settings: Settings,
        prometheus: str | None = None,
        look: Callable[[], Snapshot] | None = None,
    ) -> None:
        self.store, self.settings, self._cache, self._look = store, settings, cache, look
        limits = Limits(parse_duration(settings.portal.task_time), parse_mib(settings.portal.task_memory))
        self.roles, self.workers, self.tasks = Roles(settings.portal), Workers(), Tasks(cache / "tasks", limits)
        self.outlines, self.presents = dict[str, Outline](), dict[str, Present]()
        self.stamp: object = None
        self._indexer, self._index_limits = Child(niceness=19, threads=1), Limits(DAY, limits.memory_mib)
        self._indexed, self._catalogues = dict[str, Catalogue](), dict[str, Catalogue]()
        self._scraper, self._scraped = prometheus and ScrapedGpus(prometheus), dict[str, NodeState]()
        self._slurm, self._recent = SlurmNow(), Recent()
        self._own_name: str | None = None
        self._troubles, self._done_pct, self._due = dict[str, Notice](), 0.0, 0.0
        self._stopped, self._ready, self._joining = threading.Event(), threading.Event(), threading.Lock()
        self._has_slurm, self._began = installed("squeue") and not look, time.monotonic()

    @contextmanager
    def running(self) -> Iterator["Site"]:
        """Raises FallowError if the store cannot be read."""
        shutil.rmtree(self.tasks.folder, ignore_errors=True)
        self.tasks.folder.mkdir()
        try:
            self._read_outlines()
            threading.Thread(target=self.workers.start, args=[warm_up], daemon=True).start()
            if self._has_slurm:
                self._repeat("Slurm's queue", self._ask_slurm, ASK_SLURM_EVERY_S, wait=True)
            if self._has_slurm and installed("sacctmgr"):
                self._repeat("Slurm's list of users", self.roles.ask_slurm, ASK_EVERY_S, wait=True)
            if self._has_slurm and installed("sacct"):
                self._repeat("Slurm's accounting", self._ask_accounting, ASK_SLURM_EVERY_S, rest=_REST, wait=True)
            if self._scraper:
                self._repeat("Prometheus", self._ask_prometheus, PUBLISH_EVERY_S, wait=True)
            self._repeat("The nodes' states", self._read_states, 5, wait=True, rest=3 * _REST, longest_s=10)
            self._began = time.monotonic()
            self._repeat("The store", self._update_index, _LOOK_EVERY_S)
            yield self
        finally:
            self._stopped.set()
            for own in (self._indexer, self.workers, self.tasks):
                own.close()

    @property
    def local_name(self) -> str | None:
        """The store's name for the cluster whose Slurm answers here."""
        (only, *more), slurm = self.outlines.values(), self._slurm
        if not self._has_slurm or only.history.is_anonymized or "generated" in only.history.traits:
            return None
        if self._own_name in self.outlines:
            return self._own_name
        if more or (only.is_named and self._own_name):
            return None
        # People also look at other sites' logs.
        nodes = {node.name for node in slurm.nodes or ()}
        return None if nodes and only.hosts and only.hosts.isdisjoint(nodes) else only.name

    @property
    def troubles(self) -> list[Notice]:
        return list(self._troubles.values())

    def catalogues(self) -> Mapping[str, Catalogue]:
        if not self._ready.wait(max(0, self._began + _FIRST_WAIT_S - time.monotonic())):
            if "The store" in self._troubles:
                raise BusyError("the portal cannot read the store. Its log says why.")
            raise BusyError(f"the portal is reading the store for the first time, and is {self._done_pct:.0f}% done.")
        return self._catalogues

    def _repeat(
        self,
        source: str,
        work: Callable[[], None],
        every_s: float,
        *,
        wait: bool = False,
        rest: float = 0,
        longest_s: float = DAY,
    ) -> None:
        """Between rounds it pauses `rest` times as long as one took, from `every_s` to `longest_s`.

        With `wait`, this returns after the first round, or after a few seconds if that hangs.
        """
        tried = threading.Event()

        def loop() -> None:
            while not self._stopped.is_set():
                began = time.monotonic()
                try:
                    work()
                    self._troubles.pop(source, None)
                except Exception as error:
                    self._note_failure(source, error)
                tried.set()
                self._stopped.wait(min(max(every_s, rest * (time.monotonic() - began)), longest_s))

        threading.Thread(target=loop, name=source, daemon=True).start()
        tried.wait(5 * wait)

    def _note_failure(self, source: str, error: Exception) -> None:
        if source not in self._troubles and not self._stopped.is_set():
            _log.warning("%s cannot be read: %s", source, error, exc_info=not isinstance(error, FallowError | OSError))
        text = f"{source} cannot be read just now, so what comes from it may be missing or old."
        self._troubles[source] = Notice("warning", text, (str(error).rpartition("` ")[2],))

    def _ask_slurm(self) -> None:
        self._slurm = ask_slurm_now()
        if self._own_name is None and self._slurm.nodes is not None:
            self._own_name = ask_cluster_name() or ""
        self._join_news()

    def _ask_accounting(self) -> None:
        if (name := self.local_name) is not None:
            covers = self.outlines[name].covers
            self._recent = self._recent.renewed(covers[-1][1] if covers else None, datetime.now(UTC))
            self._join_news()

    def _ask_prometheus(self) -> None:
        assert self._scraper
        self._scraper.ask()
        self._scraped = self._scraper.states(self._slurm.queue)

    def _read_states(self) -> None:
        presents, local = {}, self.local_name
        for name in (outlines := self.outlines):
            view, is_scraped = ClusterView(state_folders(self.store, name)), name == local or len(outlines) == 1
            slurm, scraped = self._slurm if name == local else SlurmNow(), self._scraped if is_scraped else {}
            presents[name] = Present(self._look() if self._look else view.beside(slurm, scraped))
        self.presents = presents

    def _read_outlines(self) -> None:
        stamp = history_stamp(self.store)
        self.outlines = self._indexer.call(partial(read_outlines, self.store, self._cache), self._index_limits)
        self.stamp = stamp

    def _update_index(self) -> None:
        """At once after an import, and otherwise as often as a tenth of one core allows."""
        if (stamp := history_stamp(self.store)) == self.stamp and time.monotonic() < self._due:
            if "The store" in self._troubles:
                raise FallowError(self._troubles["The store"].examples[0])
            return
        began = time.monotonic()
        try:
            if stamp != self.stamp:
                self.stamp = stamp
                self._read_outlines()
            self._index()
        finally:
            self._due = time.monotonic() + max(_INDEX_EVERY_S, _REST * (time.monotonic() - began))

    def _index(self) -> None:
        recent, local, before = self._recent, self.local_name, self._indexed
        news = {} if local is None else {local: recent.jobs}
        work = partial(update_index, self.outlines, news, self._cache, self.settings.findings)
        indexes = self._indexer.call(work, self._index_limits, self._note_progress)
        loaded = {part.source: part for own in before.values() for part in own.parts if isinstance(part.source, Path)}
        spans = {name: [*own.outline.covers, *[recent.span] * (name == local)] for name, own in indexes.items()}
        self._indexed = {
            name: Catalogue.of(index, loaded, union(filter(None, spans[name]), estimated=False))
            for name, index in indexes.items()
        }
        self._join_news()
        self._ready.set()
        # A request may still read the round before's files.
        used = {name for own in (*before.values(), *self._indexed.values()) for name in own.index.files}
        for path in self._cache.glob("[0-9a-f]" * 24 + ".*"):
            if path.stem not in used:
                path.unlink(missing_ok=True)

    def _note_progress(self, _: str, fraction: float | None) -> None:
        self._done_pct = 100 * (fraction or 0)

    def _join_news(self) -> None:
        with self._joining:
            catalogues, name = dict(self._indexed), self.local_name
            if name is not None and name in catalogues:
                news = self._recent.with_queue(self._slurm.queue or (), datetime.now(UTC))
                catalogues[name] = catalogues[name].with_news(news)
            self._catalogues = catalogues
