"""The compiled Slurm model against a plain one that takes no shortcut."""

import random
from dataclasses import replace

import numpy as np
import pytest
from helpers.compiled_slurm import compiled_runs
from helpers.plain_planner import Job
from helpers.plain_slurm import Controller, Era, Qos, Site
from helpers.support import seeds

from fallow.slurm.scheduling import Scheduling

USERS = ("a", "b", "c")
RULES = (
    "arrays", "dependencies", "reservations", "preemption", "features", "weights", "partitions", "timed_limits",
    "accrual", "opening_usage", "changes",
)  # fmt: skip


def drawn_settings(chance):
    pick = chance.choice
    return Scheduling(
        multifactor=True,
        weight_age=pick([0, 1000]),
        weight_fair_share=pick([0, 0, 700]),
        max_age_s=pick([600, 5000]),
        half_life_s=pick([0, 900, 900]),
        bf_interval_s=pick([30, 30, 7]),
        bf_window_s=pick([600, 1500, 86400]),
        bf_window_linear_s=pick([0, 0, 60]),
        bf_resolution_s=pick([60, 60, 10, 200]),
        bf_max_job_test=pick([500, 500, 6]),
        bf_max_job_user=pick([0, 0, 3]),
        bf_max_job_array_resv=pick([20, 2]),
        bf_job_part_count_reserve=pick([0, 0, 0, 2]),
        bf_min_age_reserve_s=pick([0, 0, 0, 400]),
        bf_busy_nodes=chance.random() < 0.25,
        least_loaded=chance.random() < 0.15,
        default_queue_depth=pick([100, 2]),
        backfill=chance.random() < 0.95,
        modern_backfill=chance.random() < 0.5,
        youngest_first=chance.random() < 0.2,
        strict_order=chance.random() < 0.2,
        reorder_count=pick([1, 1, 0]),
        requeue_delay_s=pick([120, 5]),
        preempt_pause_s=pick([40, 300]),
        ends_in_grace_count=chance.random() < 0.7,
        signal_outlasts_run=chance.random() < 0.4,
    )


def drawn_site(chance, rules):
    pick = chance.choice
    sizes = [pick([(4, 32), (4, 32), (8, 40)]) for _ in range(chance.randint(2, 7))]
    every = frozenset(range(len(sizes)))
    era = Era(0, drawn_settings(chance), pick([{}, {"a": ("at_once", 5)}]))
    site = Site(sizes, {"all": every, "some": frozenset(range(len(sizes) // 2, len(sizes)))}, [era], USERS)
    site.down = [(chance.randrange(len(sizes)), since, since + 700) for since in pick([(), (0, 400)])]
    if "timed_limits" in rules:
        era.caps |= {"b": ("run_time", 4000), "c": (pick(["budget", "safe_budget"]), pick([2000, 6000]))}
    if "accrual" in rules:
        era.ageing, era.settings = {"a": 1, "b": 2}, replace(era.settings, weight_age=1000)
    if "opening_usage" in rules:
        era.usage, era.settings = {"a": 9000, "c": 1500}, replace(era.settings, weight_fair_share=700)
    if "weights" in rules:
        site.weights = [pick([1, 2, 9]) for _ in sizes]
    if "reservations" in rules:
        begin = chance.randrange(300, 1200)
        site.windows = [(1, -1, begin, begin + 500, frozenset([0])), (2, pick([-1, 900]), 1700, 1930, every)]
    if "preemption" in rules:
        modes = ["requeue", "cancel", "suspend"]
        site.qos = [
            Qos(preempts=(1, 2)),
            Qos(pick([(), (2,)]), pick([(), (1,)]), pick(modes), 2, pick([0, 100]), pick([0, 70])),
            Qos((), (), pick(modes), 1, pick([0, 100]), pick([0, 70]), chance.random() < 0.3),
        ]
    if "changes" in rules:
        caps = {user: (limited, 2 * most) for user, (limited, most) in era.caps.items()}
        later = Era(chance.randrange(1, 1500), drawn_settings(chance), caps, {"a": 3}, {"b": 5}, pick([{}, {"b": 800}]))
        era.removed = pick([frozenset(), frozenset([1])])
        site.eras.append(later)
    return site


def drawn(seed, rules):
    chance = random.Random(seed)
    site, pick, entries = drawn_site(chance, rules), chance.choice, []
    overlapping = "partitions" in rules or chance.random() < 0.4

    def sometimes(rule, share):
        return rule in rules and chance.random() < share

    for arrival in [0, *sorted(chance.randrange(1500) for _ in range(25 if "arrays" in rules else 45))]:
        names = (
            list(site.partitions)[:: pick([1, -1])] if sometimes("partitions", 0.4) else [pick(list(site.partitions))]
        )
        names, qos = names if overlapping else ["all"], chance.randrange(len(site.qos))
        run = chance.randint(1, pick([100, 700]))
        job = Job(
            arrival,
            run,
            run + chance.randrange(pick([1, 200, 1500])),
            0,
            pick([1, 1, 2, 3, 4]),
            pick([2, 4, 8, 20]),
            None,
        )
        job = replace(
            job,
            user=pick(USERS),
            qos=qos,
            bonus=pick([0, 0, 150, 600]) * (seed % 3 == 0),
            requeues=chance.random() < 0.9,
        )
        featured = (
            frozenset(range(1, len(site.sizes), 2)) | {len(site.sizes) - 1} if sometimes("features", 0.4) else None
        )
        nodes = {name: site.partitions[name] & (featured or site.partitions[name]) for name in names}
        if sometimes("reservations", 0.1) and arrival >= site.windows[0][2]:
            job.reservation, nodes = 1, {"all": site.windows[0][4]}
        job.width = min(pick([1, 1, 1, 1, 2, 3]), *map(len, nodes.values()))
        if sometimes("dependencies", 0.3) and entries:
            job.after = tuple({entry.first or entry for entry in chance.choices(entries, k=2)})
        tasks = chance.randint(2, 9) if sometimes("arrays", 0.3) else 1
        if tasks > 1:
            job.array, site.throttles = len(site.throttles), (*site.throttles, pick([0, 1, 3]))
        for _ in range(tasks):
            task = replace(job, run=chance.randint((run + 1) // 2, run))
            task.cancelled = arrival + chance.randint(1, 500) if chance.random() < 0.08 and not qos else task.cancelled
            own = [
                replace(
                    task,
                    partition=name,
                    nodes=usable,
                    tier=(name == "some" and seed % 2) + 2 * (3 - qos) + 8 * job.reservation,
                )
                for name, usable in nodes.items()
            ]
            entries += [own[0], *(replace(other, first=own[0]) for other in own[1:])]
    return entries, site


def assert_same_runs(seed, rules):
    entries, site = drawn(seed, rules)
    assert compiled_runs(entries, site) == Controller(entries, site).all_runs()


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_every_run_equals_the_plain_models(seed):
    assert_same_runs(seed, ())


@pytest.mark.parametrize("seed", seeds(4, 60))
@pytest.mark.parametrize("rule", RULES)
def test_so_it_does_with_each_rule(rule, seed):
    assert_same_runs(seed, (rule,))


# In 142, the order of victims changes while jobs run.
@pytest.mark.parametrize("seed", sorted({*seeds(10, 300), 142}))
def test_so_it_does_with_all_rules_at_once(seed):
    assert_same_runs(seed, RULES)


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_a_pool_backfills_only_what_delays_no_earlier_job(seed):
    """With exact limits and no rounding, that is conservative backfill with the plan made afresh each time."""
    chance, capacity, pool = random.Random(seed), 16, frozenset([0])
    jobs = []
    for arrival in [0, *sorted(chance.randrange(600) for _ in range(40))]:
        run = chance.randint(1, 120)
        jobs.append(Job(arrival, run, run + chance.randrange(100), 1, chance.randint(1, 12), 1, pool, "a", "p"))
    settings = Scheduling(bf_interval_s=1, bf_resolution_s=1, bf_window_s=10**6)
    site = Site([(capacity, 99)], {"p": pool}, [Era(0, settings)], USERS)
    starts = [start for _, _, start, *_ in compiled_runs(jobs, site, pooled=True)]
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
