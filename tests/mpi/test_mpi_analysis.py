"""The analysis, on generated records of more ranks and nodes than a test can run."""

from datetime import UTC, datetime

import numpy as np
import pytest
from helpers.support import seeds

from fallow.mpi.launch import Facts
from fallow.mpi.profile import profile_of
from fallow.mpi.records import HEADER, MEETING, SITE, TIME_BINS, Ending, Nature, RankRecord
from fallow.mpi.split import EDGES_S
from fallow.mpi.stuck import without_deadlock
from fallow.report.mpi.summary import mpi_summary

FACTS = Facts(format_version=1, command=["x"], start=datetime.now(UTC), compiler="cc", family="MPICH", job_id=None)
TRANSFER_NS = 50_000


def records_of(work_ms, per_node=4, kept=1.0, seed=0):
    """Each row of `work_ms` is a step that ends in a reduction. Each node's clock has its own offset and drift."""
    random, (steps, size) = np.random.default_rng(seed), work_ms.shape
    work = (work_ms * 1e6).astype(np.int64)
    ends = np.cumsum(work.max(axis=1) + TRANSFER_NS)
    starts = np.r_[0, ends[:-1]][:, None] + work
    ids, sample = random.integers(2**63, size=steps).astype(np.uint64), random.random(steps) < kept
    records = []
    for rank in range(size):
        node = rank // per_node

        def clock(time, node=node):
            return np.int64(time * (1 + node * 1e-4) + node * 7e12)

        header, sites = np.zeros(1, HEADER)[0], np.zeros(1, SITE)
        values = {"rank": rank, "size": size, "node": f"n{node}", "clock": node, "open_site": -1, "cores": 1}
        values |= {"start": clock(0), "end": clock(ends[-1]), "ending": Ending.FINISHED, "bin_shift": 28}
        for name, value in values.items():
            header[name] = value
        times = ends - starts[:, rank]
        classes = np.searchsorted(EDGES_S, times / 1e9, side="right") - 1
        counted = (np.bincount(classes, weights, len(EDGES_S)) for weights in (None, times))
        sites[0] = ("MPI_Allreduce", Nature.GATED_COLLECTIVE, -1, 0, steps, times.sum(), 0, *counted, 0, 0, 0)
        meetings = np.zeros(steps, MEETING)
        meetings["id"], meetings["start"], meetings["end"] = ids, clock(starts[:, rank]), clock(ends)
        meetings["size"], meetings["all_met"] = size, 1
        records.append(RankRecord(header, [], sites, meetings[sample]))
    return records


def messages_of(work_ms):
    """The same steps, but each ends in receives, which leave no record of who was last."""
    records = records_of(work_ms, per_node=work_ms.shape[1])
    for record in records:
        starts, ends = record.meetings["start"], record.meetings["end"]
        record.header["bin_shift"] = shift = int(ends[-1] // TIME_BINS).bit_length()
        edges = np.arange(TIME_BINS + 1)[:, None] << shift
        record.header["waited"] = np.diff((edges - starts).clip(0, ends - starts).sum(axis=1))
        record.sites["call"], record.sites["nature"] = "MPI_Recv", Nature.WAIT
        record.sites["waited"] = record.sites["time"]
    return [RankRecord(record.header, [], record.sites, record.meetings[:0]) for record in records]


def work(seed, steps=300, size=16, scatter=0.3):
    return 10 * np.random.default_rng(seed).lognormal(0, scatter, (steps, size))


@pytest.mark.parametrize("kept", [1, 0.1])
def test_waits_and_efficiencies_are_exact_whatever_the_clocks_and_the_sample(kept):
    each = work(1)
    run_ms = (each.max(axis=1) + TRANSFER_NS / 1e6).sum()
    profile = profile_of(records_of(each, kept=kept), FACTS)
    waits_ms = each.max(axis=1, keepdims=True) - each
    assert profile.by_rank["wait_s"].to_numpy() == pytest.approx(waits_ms.sum(axis=0) / 1e3, rel=1e-3)
    assert profile.transfer_pct == pytest.approx(100 * 300 * 0.05 / run_ms, rel=0.03)
    assert profile.pop.parallel_pct == pytest.approx(100 * each.sum(axis=0).mean() / run_ms, rel=1e-3)
    assert profile.pop.load_balance_pct == pytest.approx(100 * each.mean() / each.mean(axis=0).max(), rel=1e-3)
    assert profile.pop.transfer_pct == pytest.approx(100 * each.max(axis=1).sum() / run_ms, rel=1e-3)
    if kept == 1:
        assert profile.synchronisations["ranks"].len() == 300
        assert np.bincount(profile.synchronisations["last_rank"]).tolist() == np.bincount(each.argmax(axis=1)).tolist()


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_chance_is_not_taken_for_a_fixed_straggler(seed):
    assert profile_of(records_of(work(seed, steps=[20, 100, 400][seed % 3])), FACTS).imbalance == "moving"


@pytest.mark.parametrize(
    ("slow", "ranks", "nodes", "said"),
    [([5], (5,), (), "waiting for rank 5."), ([8, 9, 10, 11], (8, 9, 10, 11), ("n2",), "waiting for node n2.")],
)
def test_slow_ranks_and_nodes_are_named(slow, ranks, nodes, said):
    each = work(2, scatter=0.05)
    each[:, slow] *= 1.5
    profile = profile_of(records_of(each), FACTS)
    assert (profile.imbalance, profile.stragglers.ranks, profile.stragglers.nodes) == ("fixed", ranks, nodes)
    assert said in " ".join(mpi_summary(profile).split())


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("stalls_ms", [[], [150], [600], [200, 400]], ids=str)
def test_a_stall_does_not_hide_a_fixed_straggler(size, stalls_ms):
    each = np.full((40, size), 0.1)
    each[:, 1] = 15
    each[: 10 * len(stalls_ms) : 10, 1] += stalls_ms
    late = profile_of(messages_of(each), FACTS).stragglers
    assert (late.ranks, late.rounds_are) == ((1,), "periods")
    assert late.p_value < 0.01
    assert late.rounds <= 20


@pytest.mark.parametrize("size", [2, 16])
def test_a_stall_is_not_taken_for_a_fixed_straggler(size):
    profiles = []
    for seed in range(20):
        each = work(seed, steps=100, size=size)
        each[30, 1] += 4 * (each.max(axis=1) - each[:, 1]).sum()
        profiles.append(profile_of(messages_of(each), FACTS))
    assert all(profile.stragglers.fixed_share_pct > 50 for profile in profiles)
    # One in a hundred is significant by chance.
    assert [profile.imbalance for profile in profiles].count("moving") >= 19


def test_a_few_long_waits_are_too_few_to_test():
    late = profile_of(messages_of(np.tile([1.0, 500], (3, 1))), FACTS).stragglers
    assert (late.ranks, late.rounds, late.p_value) == ((1,), 2, None)


def test_even_work_has_no_imbalance():
    assert profile_of(records_of(work(3, scatter=0.01)), FACTS).imbalance == "none"


def test_ranks_in_one_collective_or_with_a_computing_thread_are_not_stuck():
    def stuck(meeting=0, open_is_busy=0):
        records = records_of(np.ones((1, 2)))
        for record in records:
            record.header["open_site"], record.header["ending"], record.header["end"] = 0, Ending.RUNNING, 9e9
        records[1].header["last_meeting"], records[1].header["open_is_busy"] = meeting, open_is_busy
        return without_deadlock(records)[1].height

    assert (stuck(), stuck(meeting=8), stuck(meeting=8, open_is_busy=1)) == (0, 2, 0)
