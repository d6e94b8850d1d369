"""What each job needs of a GPU, and what its earlier runs had shown of that when it was submitted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.samples.gpu_needs import ASKS_ONE_GPU, NEEDS, ON_ONE_GPU
from fallow.model.steps import Floats
from fallow.replay.demands import distinct_rows
from fallow.replay.prediction import MEMORY_S, features, last_runs

SERIES = ("user", "name")
FEWEST_RUNS, MOST_RUNS = 2, 5
# If a smaller share of the one-GPU jobs' hours was measured, every job's use is drawn at random.
LEAST_MEASURED_PCT = 50
# The percentage of light series in the low, middle and high profile, and the share of their runs that are heavy.
LIGHT_PCTS, _SURPRISES = (20, 35, 50), 0.05
_LIGHT = {"need_busy": (0.08, 0.28), "need_mib": (0.02, 0.2)}
_HEAVY = {"need_busy": (0.6, 1.0), "need_mib": (0.1, 0.9)}
_LIGHT_SMS_OF_BUSY = 0.3
_ASSUMED_GPU_MIB = 40_960
_FIGURES = ("need_busy", "need_sms", "need_mib")


@dataclass(frozen=True)
class Needs:
    """`runs` has the jobs that used one GPU. `measured_pct` is the measured share of their hours, if there are any."""

    runs: pl.DataFrame
    measured_pct: float | None
    smallest_gpu_mib: int | None

    @staticmethod
    def of(jobs: pl.DataFrame, refresh_s: int) -> "Needs":
        """`jobs` has the columns of NEEDS. An earlier run counts only after the next refresh of the table."""
        is_measured = pl.col("need_busy").is_not_null() & pl.col("need_mib").is_not_null()
        figures = pl.sum("run_s"), pl.col("run_s").filter(is_measured).sum().alias("known"), pl.min("gpu_mib")
        total_s, known_s, smallest = jobs.lazy().filter(ASKS_ONE_GPU).select(figures).collect().row(0)
        runs = _runs(jobs, "job").with_columns(moment=pl.col("submitted").fill_null(0) // refresh_s * refresh_s)
        return Needs(runs, 100 * known_s / total_s if total_s else None, int(smallest) if smallest else None)

    @property
    def is_measured(self) -> bool:
        return (self.measured_pct or 0) >= LEAST_MEASURED_PCT and self.smallest_gpu_mib is not None

    @property
    def gpu_mib(self) -> int:
        """The memory of the smallest GPU seen, since a shard may land on any."""
        return self.smallest_gpu_mib or _ASSUMED_GPU_MIB

    def table(self, light_pct: int | None = None, seed: int = 0) -> pl.DataFrame:
        """For each `job`: the three needs, and as `known_busy` and so on, the highest of its series' last runs.

        Needs are measured or, with `light_pct`, drawn at random so that this share of the series is light.
        """
        return self._measured if light_pct is None else self._with_known(self._drawn(light_pct, seed))

    @cached_property
    def _measured(self) -> pl.DataFrame:
        return self._with_known({name: self.runs[name].to_numpy() for name in _FIGURES}, measured=True)

    @cached_property
    def _earlier_rows(self) -> NDArray[np.intp]:
        return _earlier(self.runs, self.runs, pl.lit(True))

    def _with_known(self, needs: dict[str, Floats], *, measured: bool = False) -> pl.DataFrame:
        table, known = self.runs, {}
        for name, values in needs.items():
            rows = _earlier(table, table, pl.col(name).is_not_null()) if measured else self._earlier_rows
            known[name.replace("need", "known")] = _highest(table, values, rows, self._earlier_rows[0])
        return pl.DataFrame({"job": table["job"], **needs, **known}).fill_nan(None)

    def _drawn(self, light_pct: int, seed: int) -> dict[str, Floats]:
        """Random needs. Every profile uses the same draws, so that a higher one only adds light series."""
        random, (names, series) = np.random.default_rng([seed, 6]), distinct_rows(self.runs.select(SERIES))
        is_light = (100 * random.random(names.height) < light_pct)[series] & (random.random(len(series)) >= _SURPRISES)
        levels = {name: random.random(names.height)[series] for name in _LIGHT}
        busy, memory = (
            np.where(is_light, np.interp(level, (0, 1), _LIGHT[name]), np.interp(level, (0, 1), _HEAVY[name]))
            for name, level in levels.items()
        )
        sms = busy * np.where(is_light, _LIGHT_SMS_OF_BUSY, 1)
        return {"need_busy": busy, "need_sms": sms, "need_mib": memory * self.gpu_mib}


def known_at(jobs: pl.DataFrame, moment: int) -> Iterator[tuple[tuple[str, ...], float, float]]:
    """Each series, with its `known_mib` and `known_busy` at `moment`: what the submit module's table holds."""
    table = _runs(jobs).filter(pl.col("ended").is_between(moment - MEMORY_S, moment))
    asked = table.select(SERIES).unique().sort(SERIES).with_columns(moment=pl.lit(moment, pl.Int64))
    latest = _earlier(table, asked, pl.lit(True))[0]
    mib, busy = (
        _highest(table, table[name].to_numpy(), _earlier(table, asked, pl.col(name).is_not_null()), latest)
        for name in ("need_mib", "need_busy")
    )
    rows = zip(asked.select(SERIES).iter_rows(), mib.tolist(), busy.tolist(), strict=True)
    return (row for row in rows if not np.isnan(row[1:]).any())


def _runs(jobs: pl.DataFrame, *more: str) -> pl.DataFrame:
    candidates = jobs.filter(ON_ONE_GPU)
    broke_off = pl.col("state").is_in(("FAILED", "OUT_OF_MEMORY", "TIMEOUT")).fill_null(False)
    return features(candidates).hstack(candidates.select(*more, *NEEDS, is_sound=~broke_off))


def _earlier(table: pl.DataFrame, asked: pl.DataFrame, usable: pl.Expr) -> NDArray[np.intp]:
    return last_runs(table, asked, SERIES, usable, MOST_RUNS)


def _highest(table: pl.DataFrame, values: Floats, rows: NDArray[np.intp], latest: NDArray[np.intp]) -> Floats:
    """The highest value among the `rows`, rounded like the submit module's table so that both decide alike.

    NaN, and so a whole GPU, with too few good runs or if the latest one failed: sharing may have been the cause.
    """
    highest, is_sound = np.append(values, -np.inf)[rows].max(axis=0), np.append(table["is_sound"], False)
    return np.where(is_sound[latest] & (is_sound[rows].sum(axis=0) >= FEWEST_RUNS), highest.round(4), np.nan)
