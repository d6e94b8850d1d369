"""The jobs of one replay, as parallel arrays."""

import numpy as np
from numpy.typing import NDArray

from fallow.replay.engine.common.layout import Int32s, Int64s


class JobArrays:
    """A job is an index into these arrays, which are in order of arrival.

    Times are seconds from the first arrival, with `0 <= run <= limit` and `1 <= limit`. `size` is the job's total
    of the machine's first resource, `shape` its row in the machine's demands, and `weight` the largest share of any
    resource that it holds.
    """

    def __init__(
        self,
        *,
        arrival: Int64s,
        run: Int64s,
        limit: Int64s,
        size: Int64s,
        shape: Int32s,
        user: Int32s,
        weight: NDArray[np.float64],
    ) -> None:
        self.count = len(arrival)
        self.users = int(user.max(initial=0)) + 1
        self.arrival = arrival
        self.run = run
        self.limit = limit
        self.size = size
        self.shape = shape
        self.user = user
        self.weight = weight
