"""Reports and what-if runs, one at a time in the background."""

import pickle
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from fallow.model.options import Filter
from fallow.portal.child import Child, LimitError, Limits
from fallow.portal.errors import BusyError
from fallow.recommend.proposal import with_keys

MOST_OPEN, MOST_KEPT = 5, 30
Kind = Literal["report", "whatif"]


@dataclass
class Task:
    """A what-if has `scenarios`, and a report the `stamp` of the store. `done_pct` is of the present `step`."""

    kind: Kind
    user: str
    where: Filter
    scenarios: Sequence[Mapping[str, Any]] = ()
    stamp: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    submit: datetime = field(default_factory=lambda: datetime.now(UTC))
    state: Literal["waiting", "running", "done", "failed", "cancelled"] = "waiting"
    step: str | None = None
    done_pct: float | None = None
    error: str | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")


class Tasks:
    """Results wait in `folder`, so that they take none of the server's memory."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder, self._limits, self._lock = folder, limits, threading.RLock()
        self._tasks, self._children = dict[str, Task](), dict[str, Child]()
        self._waiting = SimpleQueue[tuple[Task, Child, Callable[[], object]]]()
        threading.Thread(target=self._run, name="tasks", daemon=True).start()

    def all(self) -> list[Task]:
        """The newest come first."""
        with self._lock:
            return list(self._tasks.values())[::-1]

    def submit(self, task: Task, work: Callable[[], object]) -> Task:
        with self._lock:
            if sum(other.is_open for other in self._tasks.values()) >= MOST_OPEN:
                raise BusyError(f"{MOST_OPEN} reports or what-if runs are under way. Wait for one, or cancel it.")
            for old in [other for other in self.all()[MOST_KEPT - 1 :] if not other.is_open]:
                self.result(self._tasks.pop(old.id)).unlink(missing_ok=True)
            self._tasks[task.id], self._children[task.id] = task, Child(niceness=10)
            self._waiting.put((task, self._children[task.id], work))
        return task

    def result(self, task: Task) -> Path:
        return self.folder / f"{task.id}.pickle"

    def cancel(self, task: Task) -> None:
        with self._lock:
            if task.is_open:
                task.state = "cancelled"
                self._children[task.id].close()

    def close(self) -> None:
        for task in self.all():
            self.cancel(task)

    def _run(self) -> None:
        while True:
            task, child, work = self._waiting.get()
            with self._lock:
                task.state = "running" if task.is_open else task.state
            error = None
            try:
                child.call(partial(_saved, work, self.result(task)), self._limits, partial(_progress, task))
            except LimitError as stopped:
                error = f"{stopped} Choose a shorter period, or raise task_time or task_memory in the settings."
            except Exception as failure:
                error = with_keys(str(failure))
            with self._lock:
                self._children.pop(task.id).close()
                task.step = task.done_pct = None
                if task.is_open:
                    task.state, task.error = "failed" if error else "done", error


def _progress(task: Task, step: str, fraction: float | None) -> None:
    task.step, task.done_pct = step, None if fraction is None else round(100 * fraction, 1)


def _saved(work: Callable[[], object], path: Path) -> None:
    path.write_bytes(pickle.dumps(work()))
