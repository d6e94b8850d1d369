"""Generated samples of the kinds of program that a university's cluster runs. Nothing here is measured."""

from dataclasses import dataclass

import numpy as np

from fallow.analysis.periods.grids import Grid
from fallow.analysis.periods.series import Series

TICK_S = 0.1
IDLE_W, FULL_W = 75, 500


@dataclass(frozen=True)
class Kind:
    """A kind of program: how common it is, and ranges to draw from. `sm_pct` and `busy_pct` apply between stalls."""

    weight: float
    sm_pct: tuple[float, float]
    busy_pct: tuple[float, float]
    memory_gib: tuple[float, float]
    period_s: tuple[float, float] | None = None
    stall_share: tuple[float, float] = (0, 0)
    link: str | None = None
    lags: bool = False


# The weights are shares of the jobs. They are set so that, as in the published study, over 70% of all jobs hold under
# 20% of their GPU's memory, and half average under 5% SM activity.
ONE_GPU = (
    Kind(0.43, (0.3, 4), (8, 28), (0.7, 6)),  # a small model
    Kind(0.10, (0.5, 4.5), (85, 99), (0.5, 4)),  # tiny kernels without a pause
    Kind(0.14, (55, 80), (70, 95), (3, 7), (0.6, 6), (0.55, 0.8)),  # a slow data loader
    Kind(0.05, (0, 0), (0, 0), (0, 0)),  # built without CUDA
    Kind(0.055, (0, 0), (0, 0), (2, 7)),  # a forgotten notebook
    Kind(0.14, (15, 45), (50, 95), (2, 7)),  # a modest simulation
    Kind(0.085, (60, 92), (95, 99), (17, 38)),  # training that fills the GPU
)
SEVERAL_GPUS = (
    Kind(0.40, (65, 92), (96, 99), (17, 38), (0.8, 5), (0.12, 0.4), "nvlink"),
    Kind(0.08, (65, 92), (96, 99), (17, 38), (1, 4), (0.3, 0.5), "nvlink", lags=True),
    Kind(0.17, (65, 92), (96, 99), (17, 38), (120, 300), (0.05, 0.15)),  # checkpoints
    Kind(0.35, (55, 92), (95, 99), (17, 38)),
)


@dataclass(frozen=True)
class Program:
    """`grid` has the samples of one GPU, or of three if the last lags. `busy` is their busy time."""

    grid: Grid
    busy: dict[str, Series]
    memory_mib: float


def draw_program(kind: Kind, random: np.random.Generator) -> Program:
    period_s, share = random.uniform(*kind.period_s or (1, 1)), random.uniform(*kind.stall_share)
    level, busy = random.uniform(*kind.sm_pct), random.uniform(*kind.busy_pct)
    ticks = np.arange(round(max(60, 12 * period_s) / TICK_S) + 1) * TICK_S
    gpus, busy_time = {}, {}
    for nth, own_share in enumerate((share, share, share / 4) if kind.lags else (share,)):
        stalled_s = ticks // period_s * own_share * period_s + np.minimum(ticks % period_s, own_share * period_s)
        stalled = np.diff(stalled_s) / TICK_S
        # A GPU that communicates stays busy, with a few SMs at work.
        activity = level * (1 - stalled * (0.88 if kind.link else 1)) * (1 + 0.03 * random.normal(size=len(stalled)))
        gpus[str(nth)] = {"activity": activity.clip(0, 100).astype(np.float32)}
        gpus[str(nth)] |= {kind.link: (90_000 * stalled).astype(np.float32)} if kind.link else {}
        busy_time[str(nth)] = (busy * (1 - stalled * (not kind.link))).astype(np.float32)
    return Program(Grid(round(TICK_S * 1000), "sm", gpus), busy_time, 1024 * random.uniform(*kind.memory_gib))
