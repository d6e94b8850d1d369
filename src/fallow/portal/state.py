"""The store, Slurm and Prometheus as the portal last saw them. Threads keep each fresh, so no request asks them."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from fallow.config import Settings
from fallow.model.samples.node_state import PUBLISH_EVERY_S, NodeState
from fallow.model.units import parse_duration, parse_mib
from fallow.portal.catalogue import Catalogue
from fallow.portal.child import Limits
from fallow.portal.errors import BusyError
from fallow.portal.indexer import Indexer
from fallow.portal.present import Present
from fallow.portal.recent import Recent
from fallow.portal.repeating import Repeater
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


class PortalState:
    """`look`, if given, replaces Slurm and the monitors. `cache` is a folder that only this user can open."""

    def __init__(
        self,
        store: Path,
        cache: Path,
        settings: Settings,
        prometheus: str | None = None,
        look: Callable[[], Snapshot] | None = None,
    ) -> None:
        self.store, self.settings, self._look = store, settings, look
        limits = Limits(parse_duration(settings.portal.task_time), parse_mib(settings.portal.task_memory))
        self.roles, self.workers, self.tasks = Roles(settings.portal), Workers(), Tasks(cache / "tasks", limits)
        self.indexer, self.readers = Indexer(store, cache, settings.findings, limits.memory_mib), Repeater()
        self.presents, self._catalogues = dict[str, Present](), dict[str, Catalogue]()
        self._scraper, self._scraped = prometheus and ScrapedGpus(prometheus), dict[str, NodeState]()
        self._slurm, self._recent = SlurmNow(), Recent()
        self._own_name: str | None = None
        self._ready, self._overlaying = threading.Event(), threading.Lock()
        self._has_slurm, self._began = installed("squeue") and not look, time.monotonic()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Raises FallowError if the store cannot be read."""
        shutil.rmtree(self.tasks.folder, ignore_errors=True)
        self.tasks.folder.mkdir()
        try:
            self.indexer.read_outlines()
            threading.Thread(target=self.workers.start, args=[warm_up], daemon=True).start()
            self._start_readers()
            yield
        finally:
            self.readers.stop()
            for own in (self.indexer, self.workers, self.tasks):
                own.close()

    @property
    def local_name(self) -> str | None:
        """The store's name for the cluster whose Slurm answers here."""
        outlines = self.indexer.outlines
        only, *more = outlines.values()
        if not self._has_slurm or only.history.is_anonymized or "generated" in only.history.traits:
            return None
        if self._own_name and self._own_name in outlines:
            return self._own_name
        if more or (only.is_named and self._own_name):
            return None
        # People also look at other sites' logs.
        nodes = self._slurm.nodes
        is_elsewhere = nodes and only.hosts and not any(node.name in only.hosts for node in nodes)
        return None if is_elsewhere else only.name

    def catalogues(self) -> Mapping[str, Catalogue]:
        if not self._ready.wait(max(0, self._began + _FIRST_WAIT_S - time.monotonic())):
            if self.indexer.failure:
                raise BusyError("the portal cannot read the store. Its log says why.")
            done = f"{self.indexer.done_pct:.0f}% done"
            raise BusyError(f"the portal is reading the store for the first time, and is {done}.")
        return self._catalogues

    def _start_readers(self) -> None:
        start = self.readers.start
        if self._has_slurm:
            start("Slurm's queue", self._ask_slurm, lambda _: ASK_SLURM_EVERY_S)
        if self._has_slurm and installed("sacctmgr"):
            start("Slurm's list of users", self._ask_roles, lambda _: ASK_EVERY_S)
        if self._has_slurm and installed("sacct"):
            start("Slurm's accounting", self._ask_accounting, lambda took_s: max(ASK_SLURM_EVERY_S, 9 * took_s))
        if self._scraper:
            start("Prometheus", self._ask_prometheus, lambda _: PUBLISH_EVERY_S)
        start("The nodes' states", self._read_states, lambda took_s: min(10, max(5, 30 * took_s)))
        self._began = time.monotonic()
        start("The store", self._update_index, lambda _: 2, wait=False)

    def _ask_slurm(self) -> None:
        self._slurm = ask_slurm_now()
        if self._own_name is None and self._slurm.nodes is not None:
            self._own_name = ask_cluster_name() or ""
        self._overlay_recent()

    def _ask_roles(self) -> None:
        """This Slurm's operators have no rights in another site's store."""
        if self.local_name is not None:
            self.roles.ask_slurm()

    def _ask_accounting(self) -> None:
        if (name := self.local_name) is not None:
            covers = self.indexer.outlines[name].covers
            self._recent = self._recent.renewed(covers[-1][1] if covers else None, datetime.now(UTC))
            self._overlay_recent()

    def _ask_prometheus(self) -> None:
        assert self._scraper
        self._scraper.ask()
        self._scraped = self._scraper.states(self._slurm.queue)

    def _read_states(self) -> None:
        presents, local = {}, self.local_name
        for name in (outlines := self.indexer.outlines):
            view, is_scraped = ClusterView(state_folders(self.store, name)), name == local or len(outlines) == 1
            slurm, scraped = self._slurm if name == local else SlurmNow(), self._scraped if is_scraped else {}
            presents[name] = Present(self._look() if self._look else view.snapshot_with(slurm, scraped))
        self.presents = presents

    def _update_index(self) -> None:
        if self.indexer.update({} if (name := self.local_name) is None else {name: self._recent}):
            self._overlay_recent()
            self._ready.set()

    def _overlay_recent(self) -> None:
        with self._overlaying:
            catalogues, name = dict(self.indexer.catalogues), self.local_name
            if name is not None and name in catalogues:
                jobs = self._recent.with_queue(self._slurm.queue or (), datetime.now(UTC))
                catalogues[name] = catalogues[name].with_recent(jobs)
            self._catalogues = catalogues
