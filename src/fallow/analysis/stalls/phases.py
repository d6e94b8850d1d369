"""The stretches that a program has named, and what its GPUs did in each."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from fallow.formats.samples.takes import Take

_MEANS = ("sm_active_pct", "busy_pct")
PHASES = {"name": pl.String(), "count": pl.Int64(), **dict.fromkeys(("run_s", *_MEANS), pl.Float64())}


class PhaseTimes:
    def __init__(self, takes: Sequence[Take]) -> None:
        spans_ms = defaultdict[str, list[list[float]]](list)
        for take in takes:
            for phase in sorted(take.phases, key=lambda phase: phase.start_ns):
                spans_ms[phase.name].append(
                    [(ns + take.headers[0].clock_ns) / 1e6 for ns in (phase.start_ns, phase.end_ns)]
                )
        self._edges_ms = {name: np.sort(np.array(spans).T) for name, spans in spans_ms.items()}
        self._sums = {name: np.zeros((2, len(_MEANS))) for name in spans_ms}

    def add(self, samples: pl.DataFrame) -> None:
        """A sample counts in the phases that have its middle."""
        for name, (starts, ends) in self._edges_ms.items():
            middles = (samples["time"] - samples["interval_ms"] / 2).to_numpy()
            inside = samples.select(_MEANS).to_numpy()[
                np.searchsorted(starts, middles) > np.searchsorted(ends, middles)
            ]
            self._sums[name] += np.nansum(inside, 0), np.isfinite(inside).sum(0)

    def table(self) -> pl.DataFrame:
        """A row for each name, in the order of first use."""
        rows = []
        for name, (starts, ends) in self._edges_ms.items():
            means = (round(total / count, 1) if count else None for total, count in self._sums[name].T.tolist())
            rows.append((name, len(starts), round(float((ends - starts).sum()) / 1000, 3), *means))
        return pl.DataFrame(rows, PHASES, orient="row")
