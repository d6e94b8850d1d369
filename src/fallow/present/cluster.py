"""Following a cluster: Slurm's answers and the monitors' states, each read no more often than it changes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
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


@dataclass(frozen=True)
class SlurmNow:
    """Slurm's answers. Each is None if there was none."""

    nodes: list[SlurmNode] | None = None
    queue: list[QueuedJob] | None = None
    notices: tuple[Notice, ...] = ()


def ask_slurm_now() -> SlurmNow:
    nodes = None
    try:
        nodes = ask_nodes()
        return SlurmNow(nodes, ask_queue())
    except (FallowError, ValueError) as error:
        notice = Notice("warning", "Slurm gave no usable answer.", (str(error).rpartition("` ")[2],))
        return SlurmNow(nodes, None, (notice,))


class ClusterView:
    """`folders` are those of a store in which this cluster's monitors publish. Slurm is asked if it `is_local`."""

    def __init__(
        self, folders: list[Path], clock: Callable[[], float] = time.monotonic, *, is_local: bool = True
    ) -> None:
        self._folders, self._clock, self._due = folders, clock, float("-inf")
        self._is_local, self._slurm = is_local, SlurmNow()

    def snapshot(self) -> Snapshot:
        if self._is_local and self._clock() >= self._due and installed("squeue"):
            self._slurm = ask_slurm_now()
            self._due = self._clock() + ASK_SLURM_EVERY_S
        return self.snapshot_with(self._slurm, {})

    def snapshot_with(self, slurm: SlurmNow, scraped: Mapping[str, NodeState]) -> Snapshot:
        """The monitors' states now, with what others have asked of Slurm and Prometheus. A monitor's word wins."""
        notices = list(slurm.notices)
        states, now = {**scraped, **self._states(notices)}, datetime.now(UTC)
        if not states:
            notices.append(Notice("note", "No monitor reports here, so it is not known whether held GPUs work."))
        return snapshot_of(now, "cluster", list(gpus_now(slurm.nodes, states, now)), slurm.queue, notices)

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
