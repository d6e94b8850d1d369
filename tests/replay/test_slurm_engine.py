"""The compiled Slurm model against a plain one that takes no shortcut."""

import random

import numpy as np
import pytest
from helpers import plain_slurm
from helpers.support import seeds

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.controller import Controller
from fallow.replay.engine.slurm.inputs import Counters, Downtime, Jobs, Tree
from fallow.replay.engine.slurm.nodes import Nodes
from fallow.replay.engine.slurm.pools import Pools
from fallow.replay.engine.slurm.priorities import Priorities
from fallow.replay.engine.slurm.state import ControllerState
from fallow.slurm.scheduling import Scheduling

USERS = ("a", "b", "c")


def drawn(seed):
    """(jobs, node sizes, settings, what else the controller takes)"""
    chance = random.Random(seed)
    pick = chance.choice
    sizes = [pick([(4, 32), (4, 32), (8, 40)]) for _ in range(chance.randint(2, 7))]
    partitions = {"all": frozenset(range(len(sizes))), "some": frozenset(range(len(sizes) // 2, len(sizes)))}
    settings = Scheduling(
        multifactor=True,
        weight_age=pick([0, 1000]),
        max_age_s=pick([600, 5000]),
        bf_interval_s=pick([30, 30, 7]),
        bf_window_s=pick([600, 1500, 86400]),
        bf_window_linear_s=pick([0, 0, 60]),
        bf_resolution_s=pick([60, 60, 10, 200]),
        bf_max_job_test=pick([500, 500, 6]),
        bf_max_job_user=pick([0, 0, 3]),
        bf_job_part_count_reserve=pick([0, 0, 0, 2]),
        bf_min_age_reserve_s=pick([0, 0, 0, 400]),
        bf_busy_nodes=chance.random() < 0.25,
        least_loaded=chance.random() < 0.15,
        default_queue_depth=pick([100, 2]),
        backfill=chance.random() < 0.95,
    )
    overlapping = chance.random() < 0.4
    jobs = []
    for arrival in [0, *sorted(chance.randrange(1500) for _ in range(45))]:
        partition = pick(list(partitions)) if overlapping else "all"
        run = chance.randint(1, pick([100, 700]))
        limit = run + chance.randrange(pick([1, 200, 1500]))
        job = plain_slurm.Job(
            *(arrival, run, limit, min(pick([1, 1, 1, 1, 2, 3]), len(partitions[partition]))),
            *(pick([1, 1, 2, 3, 4]), pick([2, 4, 8, 20]), partitions[partition], pick(USERS), partition),
            tier=1 + (partition == "some" and seed % 2),
            bonus=pick([0, 0, 150, 600]) * (seed % 3 == 0),
        )
        job.cancelled = arrival + chance.randint(1, 500) if chance.random() < 0.08 else job.cancelled
        jobs.append(job)
    return jobs, sizes, settings, {
        "modern": chance.random() < 0.5,
        "down": [(chance.randrange(len(sizes)), since, since + 700) for since in pick([(), (0, 400)])],
        "caps": pick([{}, {"a": 5}]),
    }  # fmt: skip


def compiled_starts(jobs, sizes, settings, *, modern, down, caps, pooled=False):
    def column(value, dtype=np.int64):
        return np.array([value(job) for job in jobs], dtype)

    names = sorted({job.partition for job in jobs})
    nodes_of = {job.partition: job.nodes for job in jobs}
    members = np.array([[node in nodes_of[name] for node in range(len(sizes))] for name in names], np.uint8)
    asked = column(lambda job: (job.gpus * job.width, job.cpus * job.width, job.width, names.index(job.partition)))
    shapes, shape = np.unique(asked, axis=0, return_inverse=True)
    layout = Layout(
        capacity=np.array(sizes, np.int64),
        demand=shapes[:, :2].copy(),
        width=shapes[:, 2].astype(np.int32),
        group=shapes[:, 3].astype(np.int32),
        allowed=members,
    )
    inputs = Jobs(
        arrival=column(lambda job: job.arrival),
        accrued=column(lambda job: job.arrival),
        cancelled=column(lambda job: min(job.cancelled, 2**63 - 1)),
        run=column(lambda job: job.run),
        limit=column(lambda job: job.limit),
        shape=shape.ravel().astype(np.int32),
        user=column(lambda job: USERS.index(job.user), np.int32),
        partition=asked[:, 3].astype(np.int32),
        tier=column(lambda job: job.tier, np.int32),
        fixed_priority=column(lambda job: job.bonus, float),
    )
    cap = np.array([caps.get(user, 999) for user in USERS], np.int64)
    each = np.arange(len(jobs) + 1, dtype=np.int32)
    counters = Counters(
        cap, np.zeros(3, np.uint8), each[:-1], each, inputs.user, np.minimum(asked[:, 0], cap[inputs.user])
    )
    tree = Tree(np.zeros(1, np.int32), np.ones(1), np.zeros(1, np.uint8), inputs.user * 0, np.ones(len(jobs)))
    changes = [(moment, node, sign) for node, *span in down for moment, sign in zip(span, (1, -1), strict=True)]
    time, node, amount = np.array(sorted(changes), np.int64).reshape(-1, 3).T.copy()
    hardware = Pools(inputs, layout, settings) if pooled else Nodes(inputs, layout, settings, members, 1, modern)
    state = ControllerState(inputs, hardware, Priorities(inputs, tree, settings), Caps(counters))
    controller = Controller(state, inputs, Downtime(time, node.astype(np.int32), amount), settings)
    while controller.advance(100):
        pass
    return [None if start < 0 else start for start in state.start]


# In 92 and 147, a start puts a job that blocked others over its cap.
@pytest.mark.parametrize("seed", sorted({*seeds(12, 400), 92, 147}))
def test_every_start_equals_the_plain_models(seed):
    jobs, sizes, settings, more = drawn(seed)
    starts = compiled_starts(jobs, sizes, settings, **more)
    assert starts == plain_slurm.Controller(jobs, sizes, settings, **more).starts()


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_a_pool_backfills_only_what_delays_no_earlier_job(seed):
    """With exact limits and no rounding, that is conservative backfill with the plan made afresh each time."""
    chance, capacity = random.Random(seed), 16
    jobs = []
    for arrival in [0, *sorted(chance.randrange(600) for _ in range(40))]:
        run = chance.randint(1, 120)
        jobs.append(
            plain_slurm.Job(arrival, run, run + chance.randrange(100), 1, chance.randint(1, 12), 1, {0}, "a", "p")
        )
    settings = Scheduling(bf_interval_s=1, bf_resolution_s=1, bf_window_s=10**6)
    starts = compiled_starts(jobs, [(capacity, 99)], settings, modern=True, down=[], caps={}, pooled=True)
    for now in range(max(starts) + 1):
        free = np.full(12_000, capacity)
        for job, start in zip(jobs, starts, strict=True):
            free[: start + job.limit - now if start < now < start + job.run else 0] -= job.gpus
        for job, start in zip(jobs, starts, strict=True):
            if job.arrival <= now <= start:
                blocked = np.flatnonzero(np.append(-1, free) < job.gpus) - 1
                slot = 1 + blocked[np.argmax(np.diff(blocked, append=10**6) > job.limit + 1)]
                assert (slot == 0) == (start == now)
                free[slot : slot + job.limit] -= job.gpus
