"""Following a cluster: Slurm's answers and the monitors' states, each read no more often than it changes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from fallow.model.errors import FallowError
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.samples.node_state import NodeState
from fallow.present.gpus import gpus_now
from fallow.present.slurm import QueuedJob, SlurmNode, ask_nodes, ask_queue
from fallow.present.snapshot import Snapshot, snapshot_of
from fallow.slurm.commands import installed
from fallow.store.states import read_state

ASK_SLURM_EVERY_S = 30
Answer = TypeVar("Answer")


class ClusterView:
    """`folders` are those of a store in which this cluster's monitors publish their states."""

    def __init__(self, folders: list[Path], clock: Callable[[], float] = time.monotonic) -> None:
        self._folders, self._clock, self._due = folders, clock, float("-inf")
        self._nodes: list[SlurmNode] | None = None
        self._queue: list[QueuedJob] | None = None
        self._troubles: list[Notice] = []

    def snapshot(self) -> Snapshot:
        if self._clock() >= self._due and installed("squeue"):
            self._troubles = []
            self._nodes = self._asked(ask_nodes)
            self._queue = None if self._nodes is None else self._asked(ask_queue)
            self._due = self._clock() + ASK_SLURM_EVERY_S
        notices = list(self._troubles)
        states, now = self._states(notices), datetime.now(UTC)
        if not states:
            notices.append(Notice("note", "No monitor reports here, so it is not known whether held GPUs work."))
        return snapshot_of(now, "cluster", list(gpus_now(self._nodes, states, now)), self._queue, notices)

    def _asked(self, ask: Callable[[], Answer]) -> Answer | None:
        try:
            return ask()
        except (FallowError, ValueError) as error:
            self._troubles.append(Notice("warning", "Slurm gave no usable answer.", (str(error).rpartition("` ")[2],)))
            return None

    def _states(self, notices: list[Notice]) -> dict[str, NodeState | None]:
        states, damaged = dict[str, NodeState | None](), []
        for folder in self._folders:
            for path in sorted(folder.glob("nodes/*/state.json")):
                node = unquote(path.parent.name)
                try:
                    state = read_state(folder, node)
                except FallowError as error:
                    state = None
                    damaged.append(str(error))
                other = states.get(node)
                states[node] = other if other and (not state or other.time > state.time) else state
        if damaged:
            notices.append(Notice("warning", "Some nodes' states cannot be read.", tuple(damaged[:MAX_EXAMPLES])))
        return states
