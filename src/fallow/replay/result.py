"""The result of a replay."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from fallow.model.jobs.waits import WaitStats, wait_stats
from fallow.model.notices import Notice
from fallow.replay.sharing.effects import Effects

# A callback that gets the share of the replay that is done. It may raise to stop the replay.
Progress = Callable[[float], None]


@dataclass(frozen=True)
class Replay:
    """`jobs` has the workload's jobs that ran, with the replayed `start_s` and `wait_s`.

    `engine_s` covers building the engine's state and running it. `effects` are those of sharing GPUs.
    """

    jobs: pl.DataFrame
    engine_s: float
    notices: tuple[Notice, ...] = ()
    effects: Effects | None = None

    def stats(self) -> WaitStats:
        return wait_stats(self.jobs.select("wait_s", "run_s", "user", "counted").filter("counted"))
