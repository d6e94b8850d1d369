"""The stretches that a program has named, and what its GPUs did in each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from fallow.model.samples.records import Phase

_MEANS = ("sm_active_pct", "busy_pct")
PHASES = {"name": pl.String(), "count": pl.Int64(), **dict.fromkeys(("run_s", *_MEANS), pl.Float64())}


class PhaseTimes:
    def __init__(self) -> None:
        self._spans_ms = defaultdict[str, list[tuple[float, float]]](list)

    def add(self, phases: Iterable[Phase], clock_ns: int) -> None:
        for phase in sorted(phases, key=lambda phase: phase.start_ns):
            self._spans_ms[phase.name].append(((phase.start_ns + clock_ns) / 1e6, (phase.end_ns + clock_ns) / 1e6))

    def table(self, gpus: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """A row for each name, in the order of first use. A sample counts in the phase that has its middle."""
        rows = []
        for name, listed in self._spans_ms.items():
            spans = np.array(listed)
            inside = pl.concat(
                [pl.DataFrame(schema=dict.fromkeys(_MEANS, pl.Float32)), *(_inside(g, spans) for g in gpus)]
            )
            means = inside.select(pl.all().cast(pl.Float64).mean().round(1)).row(0)
            rows.append((name, len(spans), round(float(np.diff(spans).sum()) / 1000, 3), *means))
        return pl.DataFrame(rows, PHASES, orient="row")


def _inside(samples: pl.DataFrame, spans: np.typing.NDArray[np.float64]) -> pl.DataFrame:
    middles = (samples["time"] - samples["interval_ms"] / 2).to_numpy()
    begun, ended = (np.searchsorted(np.sort(edges), middles) for edges in spans.T)
    return samples.select(_MEANS).filter(begun > ended)
