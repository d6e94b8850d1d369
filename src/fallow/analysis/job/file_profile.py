"""The profile of a run whose samples are in a file, and not in a store."""

import math
from collections.abc import Iterable, Sequence

import polars as pl

from fallow.analysis.findings.facts import facts_of_one, run_facts
from fallow.analysis.job.profile import Profile, profile_of
from fallow.analysis.periods.phases import search_pieces
from fallow.analysis.periods.pieces import pending_pieces
from fallow.analysis.samples.digest import digest
from fallow.analysis.samples.measured import Measured
from fallow.config import Thresholds
from fallow.model.jobs.history import History
from fallow.model.samples import usage
from fallow.model.samples.recording import Recording
from fallow.store.raw import RawSamples, SpanMs

_MOST_ROWS = 1200


def profile_recordings(
    tasks: Sequence[Iterable[Recording]], span: SpanMs, limits: Thresholds
) -> tuple[Profile, pl.DataFrame]:
    """The run's profile and its GPUs' gaps. All use by jobs or by users outside Slurm counts as this run's."""
    grain_ms = 1000 * max(1, math.ceil((span[1] - span[0]) / 1000 / _MOST_ROWS))
    timelines, gaps = [pl.DataFrame(schema={**usage.USAGE, "task": pl.Int32})], [pl.DataFrame(schema=usage.GAPS)]
    raw = RawSamples()
    for task, recordings in enumerate(tasks):
        for recording in recordings:
            if recording.spans.height or recording.host_use.height:
                found = digest(recording, grain_ms)
                raw.keep(found)
                timelines.append(found.timeline.with_columns(task=pl.lit(task, pl.Int32)))
                gaps.append(found.gaps.drop_nulls("gpu_uuid"))
    own = pl.concat(timelines).filter(pl.col("holder").is_in(("job", "outside")))
    rows = own.drop("task").with_columns(job_start=pl.lit(None, usage.USAGE["job_start"]))
    periods = search_pieces(pending_pieces(rows, pl.DataFrame(schema=usage.PERIODS)), raw)
    measured = Measured.of_one_run(rows, periods)
    facts = facts_of_one(run_facts(History().jobs, measured, None, limits)) | {"run_s": (span[1] - span[0]) / 1000}
    return profile_of(facts, measured, own, raw, span, limits), pl.concat(gaps).drop("source").sort("start")
