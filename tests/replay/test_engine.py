"""Seeded property tests of the engine, on generated logs and clusters."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import plain_easy
import polars as pl
import pytest
from helpers import plain_scheduler
from helpers.support import seeds

from fallow.model.cluster import Cluster, Node
from fallow.model.errors import InputError
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import OUTAGE_SCHEMA, TIME, conform
from fallow.replay import policies
from fallow.replay.engine.textbook.orders import QueueOrder
from fallow.replay.policies import BACKFILLS, ESTIMATES, ORDERS, Policy
from fallow.replay.run import replay
from fallow.replay.scenario import build_scenario
from fallow.replay.textbook import build_engine, islands_of
from fallow.slurm.site import Site

PLACEMENTS = ("first-fit", "best-fit", "spread")


def table(rows):
    frame = pl.DataFrame(rows, infer_schema_length=None).with_row_index("job_id")
    times = [name for name in ("submit", "eligible") if name in frame.columns]
    return conform(frame.with_columns((pl.col(times) * 1000).cast(TIME))).with_columns(
        counted=True, selected=True, never_fits=False, is_rerun=False
    )


def scenario_of(jobs, cluster, policy=None):
    scope = Scope(jobs, pl.DataFrame(schema=OUTAGE_SCHEMA), False, cluster, "cpus", (), False, frozenset(), ())
    return build_scenario(scope, Site(), policy or Policy())


def timings(rng, count):
    """Coarse times, so that many events share a second. Some jobs run for 0 s and some for their whole limit."""
    grain, submit = rng.choice([1, 50]), 0
    for _ in range(count):
        submit += rng.choice([0, 0, 1, 2, 10]) * grain
        limit = rng.choice([1, 5, 20, 60, 200]) * grain
        run = rng.choice([0, limit, rng.randint(1, limit), rng.randint(1, limit)])
        yield {"submit": submit, "run_s": run, "time_limit_s": limit, "user": f"u{rng.randrange(3)}"}


def pool_case(seed, count):
    rng = random.Random(seed)
    size = rng.choice([1, 7, 64, 500])
    rows = [row | {"cpus": rng.choice([1, 1, rng.randint(1, size)])} for row in timings(rng, count)]
    return rows, Cluster("header", pool={"cpus": size})


def node_case(seed, count):
    rng = random.Random(seed)
    kinds = [{"a100": 4}, {"a100": 4}, {"v100": 2}, {"a100": 2, "v100": 2}, {"a100": 1, "1g.5gb": 3}, {}]
    memberships = [("p",), ("p",), ("q",), ("p", "q") if seed % 2 else ("q",)]
    nodes = [
        Node(f"n{nth}", rng.choice([8, 16]), rng.choice([64, 128]), rng.choice(kinds), 0, rng.choice(memberships))
        for nth in range(rng.randint(1, 7))
    ]
    nodes.append(Node("last", 16, 128, {"a100": 4, "v100": 1, "1g.5gb": 2}, partitions=("p",)))
    nodes.append(Node("other", 16, 128, {"a100": 4}, partitions=("q",)))
    rows = []
    for row in timings(rng, count):
        width, gpu_type = rng.choice([1, 1, 1, 2, 3]), rng.choice([None, None, "a100", "v100", "1g.5gb"])
        devices = rng.randint(gpu_type is not None, 3 * width)
        rows.append(
            row
            | {
                "eligible": row["submit"] + rng.choice([0, 0, 0, 40]),
                "nodes": width,
                "cpus": rng.randint(width, 9 * width),
                "mem_mib": rng.randint(1, 70 * width),
                "gpus": 0 if gpu_type == "1g.5gb" else devices,
                "mig_slices": devices if gpu_type == "1g.5gb" else 0,
                "required_gpu_type": gpu_type,
                "partition": rng.choice("pq"),
                "whole_nodes": rng.random() < 0.05,
            }
        )
    return rows, Cluster("file", tuple(nodes))


def finished(island, policy, pooled):
    engine = build_engine(island, policy, pooled=pooled)
    while engine.advance(100):
        pass
    return engine.state


def plain_starts(island, policy):
    jobs, layout = island.jobs, island.layout
    plain = [
        plain_scheduler.Job(
            jobs.arrival[n], jobs.run[n], jobs.limit[n], jobs.user[n], list(layout.demand[shape]), layout.width[shape],
            np.flatnonzero(layout.allowed[layout.group[shape]]).tolist(),
        )
        for n, shape in enumerate(jobs.shape)
    ]  # fmt: skip
    capacity = np.asarray(layout.capacity).tolist()
    return plain_scheduler.Scheduler(capacity, policy.backfill, policy.estimate, policy.placement).replay(plain)


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_easy_on_a_pool_matches_the_yardstick(seed):
    # Long enough for queues that span many pages.
    rows, cluster = pool_case(seed, 1500)
    jobs = [plain_easy.Job(r["submit"], n, r["run_s"], r["cpus"], r["time_limit_s"]) for n, r in enumerate(rows)]
    expected = plain_easy.easy(jobs, cluster.pool["cpus"])
    assert replay(scenario_of(table(rows), cluster)).jobs["start_s"].to_list() == [expected[j.id] for j in jobs]


@pytest.mark.parametrize("seed", seeds(6, 150))
@pytest.mark.parametrize("backfill", BACKFILLS)
@pytest.mark.parametrize("case", [pool_case, node_case])
def test_every_policy_matches_the_plain_scheduler(case, backfill, seed):
    rows, cluster = case(seed, 40 if backfill == "conservative" else 120)
    scenario = scenario_of(table(rows), cluster)
    estimate = ["limit", "exact", "limit" if backfill == "conservative" else "last-two"][seed % 3]
    policy = Policy(backfill=backfill, estimate=estimate, placement=PLACEMENTS[seed // 3 % 3])
    for island in islands_of(scenario):
        assert list(finished(island, policy, scenario.pooled).start) == plain_starts(island, policy)


def any_policy(seed, backfill):
    rng = random.Random(seed)
    parts = rng.choice(list(ORDERS)), backfill, rng.choice(list(ESTIMATES)), rng.choice(PLACEMENTS)
    return Policy(*parts, ageing_s=rng.choice([30, 5000]), backfill_depth=rng.choice([1, 5, 500]))


def can_ever_run(job, cluster):
    def suits(node):
        each = {name: -(-job[name] // job["nodes"]) for name in ("cpus", "mem_mib", "gpus", "mig_slices")}
        wanted = job["required_gpu_type"]
        return (
            job["partition"] in node.partitions
            and each["cpus"] <= node.cpus
            and each["mem_mib"] <= node.mem_mib
            and each["gpus"] <= node.gpus
            and (not wanted or each["gpus"] + each["mig_slices"] <= node.gres.get(wanted, 0))
        )

    return sum(map(suits, cluster.nodes)) >= job["nodes"]


def check_node(node, holdings):
    """`holdings` has (start, end, job, the job's nth node) for everything that ran on the node."""
    for moment, *_ in holdings:
        here = [(job, nth) for start, end, job, nth in holdings if start <= moment < end]
        used = Counter()
        for job, nth in here:
            part = {
                n: job[n] // job["nodes"] + (nth < job[n] % job["nodes"])
                for n in ("cpus", "mem_mib", "gpus", "mig_slices")
            }
            used.update(part | {job["required_gpu_type"]: part["gpus"] + part["mig_slices"]})
            assert job["partition"] in node.partitions
            assert len(here) == 1 or not job["whole_nodes"]
        assert used["cpus"] <= node.cpus and used["mem_mib"] <= node.mem_mib and used["gpus"] <= node.gpus
        assert all(used[gpu_type] <= node.gres.get(gpu_type, 0) for gpu_type in ("a100", "v100", "1g.5gb"))


@pytest.mark.parametrize("seed", seeds(6, 150))
@pytest.mark.parametrize("backfill", BACKFILLS)
def test_no_node_is_overused_no_job_starts_early_and_all_that_fit_run(backfill, seed):
    rows, cluster = node_case(seed, 300)
    scenario = scenario_of(table(rows), cluster)
    assert sorted(map(int, scenario.jobs["job_id"])) == [n for n, job in enumerate(rows) if can_ever_run(job, cluster)]
    assert scenario.jobs.height + scenario.workload.unfit.height == len(rows)
    holdings = [[] for _ in cluster.nodes]
    for island in islands_of(scenario):
        state = finished(island, any_policy(seed, backfill), scenario.pooled)
        for n, row in enumerate(island.rows):
            job = rows[int(scenario.jobs["job_id"][int(row)])]
            start = state.start[n] + island.origin_s
            assert state.start[n] >= 0 and start >= job["eligible"]
            nodes = island.nodes[
                np.asarray(state.machine.assigned)[state.machine.offset[n] : state.machine.offset[n + 1]]
            ]
            assert len(set(nodes)) == job["nodes"]
            for nth, node in enumerate(nodes):
                holdings[node].append((start, start + job["run_s"], job, nth))
    for node, held in zip(cluster.nodes, holdings, strict=True):
        check_node(node, held)


@pytest.mark.parametrize("seed", seeds(4, 100))
@pytest.mark.parametrize("backfill", BACKFILLS)
def test_a_pool_is_never_overused_and_replays_repeat(backfill, seed):
    rows, cluster = pool_case(seed, 800)
    policy = replace(any_policy(seed, backfill), placement=None)
    jobs = replay(scenario_of(table(rows), cluster, policy)).jobs
    assert jobs.height == len(rows) and jobs["wait_s"].min() >= 0
    start, end, cpus = jobs["start_s"].to_numpy(), (jobs["start_s"] + jobs["run_s"]).to_numpy(), jobs["cpus"].to_numpy()
    assert (((start <= start[:, None]) & (start[:, None] < end)) @ cpus).max() <= cluster.pool["cpus"]
    shuffled = table(rows).sample(fraction=1, shuffle=True, seed=seed)
    assert replay(scenario_of(shuffled, cluster, policy)).jobs["start_s"].equals(jobs["start_s"])


def starts(rows, cluster, policy):
    jobs = replay(scenario_of(table(rows), cluster, policy)).jobs
    return jobs.sort(pl.col("job_id").cast(int))["start_s"].to_list()


def job(submit, run, **size):
    return {"submit": submit, "run_s": run, "time_limit_s": run, **size}


ONE_CPU = Cluster("header", pool={"cpus": 1})


def test_smallest_first_passes_a_large_job_only_within_the_ageing_time():
    rows = [job(0, 1000, cpus=1), job(1, 5000, cpus=1), job(2, 10, cpus=1), job(500, 10, cpus=1)]
    assert starts(rows, ONE_CPU, Policy(order="smallest-first", ageing_s=100)) == [0, 1010, 1000, 6010]
    assert starts(rows, ONE_CPU, Policy(order="smallest-first", ageing_s=5000)) == [0, 1020, 1000, 1010]


@pytest.mark.parametrize("seed", seeds(3, 50))
def test_later_jobs_cannot_change_earlier_decisions(seed):
    rows, cluster = pool_case(seed, 400)
    policy = Policy.named("easy++", order="smallest-first", ageing_s=500)
    cut = rows[200]["submit"]
    whole, part = starts(rows, cluster, policy), starts([row for row in rows if row["submit"] < cut], cluster, policy)
    assert [min(start, cut) for start in part] == [min(start, cut) for start in whole[: len(part)]]


def test_a_new_order_is_one_small_class(monkeypatch):
    class LongestFirst(QueueOrder):
        def rank(self, job, estimate):
            return -estimate

    monkeypatch.setitem(policies.ORDERS, "longest-first", lambda jobs, _: LongestFirst(jobs))
    rows = [job(0, 1, cpus=1), job(0, 30, cpus=1), job(0, 20, cpus=1)]
    assert starts(rows, ONE_CPU, Policy(order="longest-first")) == [50, 0, 30]


def test_nodes_fragment_where_a_pool_does_not():
    cluster = Cluster("flags", (Node("a", gres={"": 4}), Node("b", gres={"": 4})))
    rows = [job(0, 100, gpus=3, nodes=1), job(0, 100, gpus=3, nodes=1), job(0, 100, gpus=2, nodes=1)]
    assert starts(rows, cluster, Policy()) == [0, 0, 100]
    assert starts(rows, cluster, Policy(placement="pool")) == [0, 0, 0]


def test_a_blocked_partition_does_not_block_one_on_other_nodes():
    cluster = Cluster("file", (Node("a", 1, partitions=("p",)), Node("b", 1, partitions=("q",))))
    rows = [job(0, 100, cpus=1, nodes=1, partition=partition) for partition in "ppq"]
    assert starts(rows, cluster, Policy.named("fcfs")) == [0, 100, 0]


def test_shards_and_whole_gpus_draw_on_the_same_cards():
    cluster = Cluster("file", (Node("a", gres={"v100": 2}, shards=8),))
    rows = [job(0, 100, nodes=1, gpus=gpus, shards=shards) for gpus, shards in ((1, 0), (0, 3), (0, 1), (0, 1))]
    assert starts(rows, cluster, Policy()) == [0, 0, 0, 100]


def test_times_beyond_the_engines_range_are_refused():
    with pytest.raises(InputError, match="1,000 years"):
        starts([job(0, 2 * 10**9, cpus=1)] * 60, ONE_CPU, Policy())
