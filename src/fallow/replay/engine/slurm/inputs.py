"""What the model is given, as plain arrays. Jobs are in order of arrival, and times count from the first one."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fallow.replay.engine.common.layout import Int32s, Int64s
from fallow.slurm.scheduling import Scheduling

Floats = NDArray[np.float64]
Flags = NDArray[np.uint8]
# A cap is on the amount in use, on that times the time limits that are left, or on the time used. With SAFE_BUDGET the
# time limits must fit too. The .pxd files repeat these numbers.
Measure = IntEnum("Measure", "AT_ONCE RUN_TIME BUDGET SAFE_BUDGET", start=0)
Mode = IntEnum("Mode", "OFF CANCEL REQUEUE SUSPEND", start=0)
Right = IntEnum("Right", "NEVER ALWAYS BY_PRIORITY", start=0)
# Why an attempt ended before its work was done.
Cause = IntEnum("Cause", "NONE PREEMPTED FAILED_SHARING", start=0)


@dataclass(frozen=True)
class Jobs:
    """A job has one row, or *entry*, for each partition that it names. They are adjacent, and `first` is the job's own.

    A job becomes eligible at its `arrival`, or once the jobs that it depends on have ended. Its wait counts from then,
    or from `eligible` if that is earlier, and its age likewise from `accrued`. If it still waits at `cancelled`, it
    leaves. Backfill plans it for its `limit`. `array` numbers its array, or is -1. `requeues` says whether it can.

    The engine changes `submit`, `eligible`, `accrued`, `run` and `shape` when a job runs again.
    """

    submit: Int64s
    arrival: Int64s
    eligible: Int64s
    accrued: Int64s
    cancelled: Int64s
    run: Int64s
    limit: Int64s
    shape: Int32s
    user: Int32s
    partition: Int32s
    first: Int32s
    array: Int32s
    requeues: Flags


@dataclass(frozen=True)
class Links:
    """How jobs hold each other back. At most `throttle[a]` tasks of array `a` run at once, unless that is 0.

    A condition is met once all its jobs have ended. `awaited` has rows of (job, condition), and `dependents` rows of
    (condition, job that waits for it). Both are in order.
    """

    throttle: Int32s
    awaited: Int32s
    dependents: Int32s


@dataclass(frozen=True)
class Shapes:
    """For each shape of the layout: the `reservation` that its jobs belong to, or 0, and their `job_class`."""

    reservation: Int32s
    job_class: Int32s


@dataclass(frozen=True)
class Tree:
    """The tree of associations, parents first, with root 0. A job bills `billing` a second to its `leaf`."""

    parent: Int32s
    is_user: Flags
    leaf: Int32s
    billing: Floats


@dataclass(frozen=True)
class Counters:
    """Totals that have a cap. A job of kind k adds `amount[n]` to `counter[n]`, for n in `offset[k]:offset[k + 1]`.

    Each has its `measure`. Backfill spends one of its tests on a job that a `tested` counter holds back,
    and passes over the others. Jobs of a kind that `ran` in the record are never held for ever.
    """

    measure: Flags
    tested: Flags
    decays: Flags
    kind: Int32s
    ran: Flags
    offset: Int32s
    counter: Int32s
    amount: Floats


@dataclass(frozen=True)
class Downtime:
    """In order of `time`, `amount` more of `node` goes out of service. On real nodes, any amount closes the node."""

    time: Int64s
    node: Int32s
    amount: Int64s


@dataclass(frozen=True)
class Windows:
    """Reservations of `nodes[w]`, in order of `begin`. Each is `known` from a time on.

    `keeps_out[w, r]` says whether it bars the jobs of reservation r, where 0 is none.
    """

    known: Int64s
    begin: Int64s
    end: Int64s
    nodes: Flags
    keeps_out: Flags


@dataclass(frozen=True)
class Classes:
    """By class of job. `preempts[a, b]` is a `Right`, and `mode` a `Mode`. Victims go by rising `rank`.

    A victim is `exempt` for so long after its start, and has `grace` more seconds once it is chosen.
    """

    preempts: Flags
    mode: Flags
    rank: Int64s
    exempt: Int64s
    grace: Int64s
    no_reserve: Flags


@dataclass(frozen=True)
class Era:
    """The configuration from `time` on. `allowed` replaces the layout's, and `members` has each partition's nodes.

    A job's priority is `fixed_priority` plus the factors for fair share and age. A higher `tier` goes first whatever
    the priority. `usage` is added to the associations' as the era begins, and `spent` to the counters'.
    """

    time: int
    settings: Scheduling
    allowed: Flags
    members: Flags
    weight: Int64s
    tier: Int32s
    fixed_priority: Floats
    shares: Floats
    usage: Floats
    caps: Floats
    spent: Floats
    accrual_caps: Floats
    classes: Classes


@dataclass(frozen=True)
class Shares:
    """Shared GPUs. Node n has `gpus[n]` of them, with `slots_per_gpu` slots each. A job takes its `slots` on one GPU.

    On real nodes, the first resource is whole GPUs and the last is slots. With pools, the last pool has the shared
    GPUs. A sharing job works at `pace`, slowed by its neighbours as in `Interference`: by `terms[0]` between users and
    `terms[1]` within one. If it `fails` or is cut off by its limit, it queues again with the shape `whole_shape`,
    unless that is -1, to run for `whole_run`. The engine then clears its `slots`.
    """

    gpus: Int32s
    slots_per_gpu: int
    slots: Int32s
    busy: Floats
    pace: Floats
    user: Int32s
    fails: Flags
    whole_shape: Int32s
    whole_run: Int64s
    terms: Floats
