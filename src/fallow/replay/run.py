"""`replay`, the only way from a scenario into an engine."""

import numpy as np
import polars as pl

from fallow.model.errors import InputError
from fallow.model.progress import report_progress
from fallow.model.units import MINUTE
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.run import replay_shared
from fallow.replay.slurm.model import replay_slurm
from fallow.replay.textbook import replay_textbook, textbook_jobs
from fallow.replay.workload import NotReplayableError


def replay(scenario: Scenario, progress: Progress = lambda _: None) -> Replay:
    if scenario.policy.is_slurm:
        jobs, engine = scenario.jobs, replay_shared if scenario.sharing else replay_slurm
    else:
        jobs, engine = textbook_jobs(scenario.jobs), replay_textbook
    if not jobs["counted"].any():
        raise NotReplayableError("no job fits")
    if scenario.seed:
        delays = pl.Series(np.random.default_rng(scenario.seed).integers(0, MINUTE + 1, jobs.height))
        if scenario.policy.is_slurm:
            # An array's tasks and a job's entries stay together.
            row = pl.int_range(pl.len())
            is_first = (
                pl.when(pl.col("array").is_null()).then(pl.col("entry_of").diff()).otherwise(pl.col("array").diff())
            )
            delays = delays.gather(jobs.select(pl.when(is_first.ne_missing(0)).then(row).forward_fill()).to_series())
        jobs = jobs.with_columns(pl.col("submit_s", "arrival_s", "queued_s", "enters_s") + delays)
        jobs = jobs.sort("enters_s", maintain_order=True)
    try:
        return engine(scenario.with_jobs(jobs), progress)
    except OverflowError as error:
        raise InputError("the replay runs for over 1,000 years. Check the log's run times and their unit.") from error


def replay_with_progress(scenario: Scenario) -> Replay:
    task = f"Replaying {'Slurm' if scenario.policy.is_slurm else scenario.policy.name}"
    return replay(scenario, lambda done: report_progress(task, done))
