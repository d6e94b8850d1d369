"""What the model is given, as plain arrays. Jobs are in order of arrival, and times count from the first one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fallow.replay.engine.common.layout import Int32s, Int64s

Floats = NDArray[np.float64]
Flags = NDArray[np.uint8]


@dataclass(frozen=True)
class Jobs:
    """Backfill plans a job for its `limit`.

    Its priority is `fixed_priority` plus the factors for fair share and for its age, which counts from `accrued`.
    A higher `tier` goes first whatever the priority. A job that still waits at `cancelled` leaves the queue.
    """

    arrival: Int64s
    accrued: Int64s
    cancelled: Int64s
    run: Int64s
    limit: Int64s
    shape: Int32s
    user: Int32s
    partition: Int32s
    tier: Int32s
    fixed_priority: Floats


@dataclass(frozen=True)
class Tree:
    """The tree of associations, parents first, with root 0. A job bills `billing` a second to its `leaf`."""

    parent: Int32s
    shares: Floats
    is_user: Flags
    leaf: Int32s
    billing: Floats


@dataclass(frozen=True)
class Counters:
    """Running totals with a cap. A job of kind k adds `amount[n]` to `counter[n]`, for n in `offset[k]:offset[k + 1]`.

    Backfill spends one of its tests on a job that a `tested` counter holds back, and passes over the others.
    """

    cap: Int64s
    tested: Flags
    kind: Int32s
    offset: Int32s
    counter: Int32s
    amount: Int64s


@dataclass(frozen=True)
class Downtime:
    """In order of `time`, `amount` more of `node` goes out of service. On real nodes, any amount closes the node."""

    time: Int64s
    node: Int32s
    amount: Int64s


@dataclass(frozen=True)
class Shares:
    """Shared GPUs. Node n has `gpus[n]` of them, with `slots_per_gpu` slots each. A job takes its `slots` on one GPU.

    On real nodes, the first resource is whole GPUs and the last is slots. With pools, the last pool has the shared
    GPUs. A sharing job works at `pace`, slowed by its neighbours as in `Interference`: by `terms[0]` between users and
    `terms[1]` within one. Job `rerun` joins the queue if this one `fails` or is cut off by its limit.
    """

    gpus: Int32s
    slots_per_gpu: int
    slots: Int32s
    busy: Floats
    pace: Floats
    user: Int32s
    fails: Flags
    rerun: Int32s
    terms: Floats
