"""What each user had used when the period opened, for fair share and for limits such as GrpTRESMins."""

import math

import polars as pl

from fallow.model.jobs.table import BEGAN, RAN, RECORDED_BILLING, STOPPED
from fallow.replay.slurm.columns import QOS, TRES_COLUMNS, looked_up
from fallow.slurm.site import JOBS, Site

c = pl.col
OWNER = ("account", "user", "partition", "qos", "gpu_type")
# Each amount is in decayed seconds of one TRES, or of one job.
AMOUNTS = (*TRES_COLUMNS, JOBS)
USAGE = pl.Schema(dict.fromkeys(OWNER, pl.String()) | dict.fromkeys(AMOUNTS, pl.Float64()))
# What sshare shows beyond the log is traced back over at most this many half-lives, since errors double with each.
_MOST_HALF_LIVES = 5
_NOISE = 0.02


def opening_usage(
    jobs: pl.DataFrame, site: Site, opening: int, listed: tuple[int, pl.DataFrame] | None
) -> pl.DataFrame:
    """USAGE of the runs that had ended by `opening`. `listed` is sshare's listing with its time, and adds what it shows
    beyond all the `jobs`.
    """
    if not site.scheduling.multifactor and site.is_complete:
        return pl.DataFrame(schema=USAGE)
    ended = pl.coalesce(c("end").dt.epoch("s"), STOPPED) < opening
    usage = _used_by(jobs.lazy().filter(RAN, ended, c("end").is_not_null()), site, opening)
    if listed is None:
        return usage
    moment, shown = listed
    half_lives = (moment - opening) / (site.scheduling.half_life_s or math.inf)
    if half_lives > _MOST_HALF_LIVES:
        return usage
    known = _used_by(jobs.lazy().filter(RAN), site, moment).group_by("account", "user").agg(c(AMOUNTS).sum())
    both = shown.join(known, on=["account", "user"], how="left", suffix=" known")
    beyond = {name: c(name) - c(f"{name} known").fill_null(0) for name in TRES_COLUMNS}
    more = both.select(
        "account",
        "user",
        **{
            name: pl.when(rest > _NOISE * c(name)).then(rest * 2**half_lives).otherwise(0)
            for name, rest in beyond.items()
        },
    )
    return pl.concat([usage, more], how="diagonal").with_columns(c(AMOUNTS).fill_null(0))


def _used_by(runs: pl.LazyFrame, site: Site, moment: int) -> pl.DataFrame:
    began, stopped = (time.clip(upper_bound=moment) - moment for time in (BEGAN, STOPPED))
    seconds = stopped - began
    if half_life_s := site.scheduling.half_life_s:
        rate = math.log(2) / half_life_s
        seconds = ((stopped * rate).exp() - (began * rate).exp()) / rate
    factor = looked_up(QOS, {name: qos.usage_factor for name, qos in site.qos.items()}, 1)
    runs = runs.with_columns(billing=pl.coalesce(RECORDED_BILLING, "cpus"), seconds=seconds * factor)
    amounts = {name: (c(column) * c("seconds")).sum() for name, column in TRES_COLUMNS.items()}
    return runs.group_by(OWNER).agg(**amounts, **{JOBS: pl.sum("seconds")}).collect().cast(USAGE).sort(OWNER)
