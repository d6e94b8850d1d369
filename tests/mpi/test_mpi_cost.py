"""The bound on a launch's slowdown, and its net gain. Expected values are worked out by hand."""

import msgspec
import numpy as np
import pytest
from helpers.launches import EAGER, launch
from test_mpi_analysis import FACTS, records_of

import fallow
from fallow.mpi.guests import Account
from fallow.mpi.reclaimed import reclaimed_of
from fallow.mpi.records import read_launches
from fallow.mpi.slowdown import total
from fallow.report.mpi.summary import mpi_summary

S = 10**9


def reclaimed(lost_s=0, cores=1, **first_rank):
    """Two ranks run for 20 s and sleep for 6 s each. Each has a guest that gets 5 s, and a keeper that takes 0.1 s."""
    records = records_of(np.full((1, 2), 20_000.0))
    for record in records:
        record.sites["calls"] = 0
        for name, value in {"end": 20 * S, "slept": 6 * S, "cores": cores}.items():
            record.header[name] = value
    for name, value in first_rank.items():
        records[0].header[name] = value
    accounts = [Account(5, 0, 0, True, None, lost_s=lost_s, keeper_s=0.1)] * 2
    return reclaimed_of([records], msgspec.structs.replace(FACTS, strategy="adaptive"), accounts, (), 12)[0]


def trials(count, mean, scatter):
    squares = {"trial_squares": count * (mean**2 + scatter**2) * 1e6, "control_squares": 1000 * scatter**2 * 1e6}
    return {"trials": count, "trial_sum": count * mean * 1e6, "controls": 1000, "open_time": 20 * S} | squares


def test_the_bound_is_the_end_of_the_interval_plus_the_keepers_time():
    found = reclaimed(**trials(100, 0.02, 0.05))
    # 2% of the run is lost, give or take 1.96 * 5% / 10, and the keepers take 0.5%.
    assert found.slowdown_pct == pytest.approx(2.04, abs=0.01)
    assert found.slowdown_range_pct == pytest.approx((1.02, 3.08), abs=0.01)
    assert found.slowdown_bound_pct == pytest.approx(3.61, abs=0.01)
    assert found.net_gain_core_s == pytest.approx(10 - 40 * 0.0349, abs=0.01)


def test_a_slowdown_costs_all_of_a_hybrid_ranks_cores_and_an_interrupted_task_gains_nothing():
    found = reclaimed(lost_s=1.5, cores=4, **trials(100, 0.02, 0.05))
    assert found.lost_cpu_s == 3 and found.net_gain_core_s == pytest.approx(7 - 160 * 0.0349, abs=0.02)


def test_lucky_trials_do_not_hide_late_wakings():
    assert reclaimed(**trials(100, -0.03, 0.05), delay=0.3 * S).slowdown_bound_pct == pytest.approx(2.04, abs=0.01)


def test_without_trials_every_sleep_counts_as_lost():
    found = reclaimed()
    assert found.slowdown_pct is None and found.slowdown_bound_pct == pytest.approx(100 * 0.605 / 0.395)
    assert found.net_gain_core_s < 0


def test_a_short_launch_has_trials_and_ends_with_a_bound(mpi, tmp_path):
    words = launch(mpi, "cases", "late", "allreduce", "moving", 100, 22_000)
    chosen = fallow.ReclaimOptions(guest="while :; do :; done", **EAGER)
    profile = fallow.reclaim_mpi(words, chosen, fallow.MpiOptions(record=tmp_path / "kept"))
    (records,) = read_launches(tmp_path / "kept")
    assert total(records, "trials") >= 2 and total(records, "controls") > 50
    assert profile.reclaimed.net_gain_core_s < profile.reclaimed.guest_cpu_s
    assert "net gain" in " ".join(mpi_summary(profile).split())
