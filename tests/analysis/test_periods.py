"""Periods: in generated series, in the H100 recording, and as a store gathers them."""

import numpy as np
import polars as pl
import pytest
from helpers.standin.signals import (
    APERIODIC,
    aperiodic,
    covered,
    cycle_starts,
    measured,
    periodic,
    periods_found,
    stalling,
)
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, T0, run_json, seeds

from fallow import query_store
from fallow.model.samples.recording import table
from fallow.report.job.profile import sparkline


def test_generated_periods_are_found_within_3_percent():
    cases = [periodic(seed) for seed in seeds(60, 1000)]
    found = [any(abs(s / true_s - 1) <= 0.03 for s in periods_found(values)) for true_s, values in cases]
    assert np.mean(found) >= 0.95


@pytest.mark.parametrize("kind", APERIODIC)
def test_none_is_found_where_there_is_none(kind):
    assert np.mean([bool(periods_found(aperiodic(kind, seed))) for seed in seeds(100, 1000)]) <= 0.01


@pytest.mark.parametrize(
    "values", [[], [50], [0] * 500, [np.nan] * 500, [0] * 250 + [90] * 250, [0, 90, 90, 90, 90] * 4]
)
def test_too_little_or_too_flat_has_no_period(values):
    assert periods_found(np.array(values, np.float32)) == []


@pytest.mark.parametrize("period_s", [0.5, 0.55, 0.65, 0.75, 1.25, 3.33, 1800])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_clean_period_gives_no_multiple_harmonic_or_beat(period_s, share):
    values = 90 * (1 - stalling(np.random.default_rng(1), period_s, share, max(300, 8 * period_s)))
    assert periods_found(values.astype(np.float32)) == [pytest.approx(period_s, rel=0.01)]


def study(tmp_path, length_s, *gpus, **more):
    return run_json("job", 1, fill(tmp_path / "store", recording(1, 0, length_s, gpus, **more)))


def rules(job):
    return {finding["rule"]: finding["gpu_hours"] for finding in job["findings"]}


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_steps_and_checkpoints_are_both_found_and_their_costs_add_up(seed, tmp_path):
    random, length_s = np.random.default_rng(seed), 2 * HOUR
    steps, saves = stalling(random, 1.7, 0.3, length_s, 0.04, 0.05), stalling(random, 600, 0.08, length_s, 0.02)
    values = 80 * (1 - steps) * (1 - saves)
    job = study(
        tmp_path, length_s, gpu(measured(random, values, 3, 0), nvlink_tx_mib_s=9000 * steps, nvlink_rx_mib_s=0)
    )
    fast, slow = job["periods"]
    assert (fast["period_s"], slow["period_s"]) == pytest.approx((1.7, 600), rel=0.03)
    assert (fast["stall_s"], slow["stall_s"]) == pytest.approx((0.51, 48), rel=0.12)
    assert (fast["transfer"], slow["transfer"]) == ("nvlink", None)
    assert fast["stall_gpu_hours"] + slow["stall_gpu_hours"] == pytest.approx(2 * (1 - values.mean() / 80), rel=0.05)
    assert rules(job).keys() == {"communication_stall", "periodic_pause"}


def test_only_the_periodic_part_of_a_run_counts(tmp_path):
    random = np.random.default_rng(0)
    values = 80 * (1 - stalling(random, 2, 0.25, 1000, 0.02))
    values[:4000], values[7000:] = 0, 80
    (period,) = study(tmp_path, 1000, gpu(values))["periods"]
    assert (period["periodic_pct"], period["stall_gpu_hours"] * HOUR) == pytest.approx((30, 75), rel=0.03)


@pytest.mark.parametrize(
    ("shares", "shifts", "timing", "lagging", "lag_share"),
    [
        ((0.3, 0.3, 0.3), (0, 0, 0), "together", None, None),
        ((0.3, 0.3, 0.3), (0, 1, 2), "apart", None, None),
        ((0.4, 0.1, 0.4), (0, 0, 0), "one_lags", 1, 0.6),
        ((0.4, 0.4, 0), (0, 0, 0), "one_lags", 2, 0.8),
        ((0.1, 0.4), (0, 0), "one_lags", 0, 0.3),
        ((0.4, 0), (0, 0), None, None, None),
        ((0.4, 0.1, 0.1), (0, 0, 0), "together", None, None),
    ],
)
def test_gpus_stall_together_or_apart_or_wait_for_one(shares, shifts, timing, lagging, lag_share, tmp_path):
    random = np.random.default_rng(0)
    starts = cycle_starts(random, 3, 360, 0.03)
    stalls = (covered(starts + shift, 3 * share, 360) for share, shift in zip(shares, shifts, strict=True))
    job = study(tmp_path, 360, *(gpu(measured(random, 85 - 80 * stalled, 2, 0)) for stalled in stalls))
    (period,) = job["periods"]
    assert (period["timing"], period["lagging_gpu_index"]) == (timing, lagging)
    assert period["stall_gpu_hours"] == pytest.approx(0.1 * sum(shares) * 80 / 85, rel=0.06)
    assert rules(job).get("lagging_gpu") == (lag_share and pytest.approx(0.1 * lag_share * 80 / 85, rel=0.08))


def test_a_gpu_lags_across_nodes(tmp_path):
    starts = cycle_starts(np.random.default_rng(0), 3, 360)
    nodes = (
        recording(1, 0, 360, [gpu(80 - 80 * covered(starts, s, 360))], f"g{n}") for n, s in enumerate((1.2, 0.3, 1.2))
    )
    (period,) = run_json("job", 1, fill(tmp_path / "store", *nodes))["periods"]
    assert (period["timing"], period["lagging_node"]) == ("one_lags", "g1")


def test_traffic_that_stalls_nothing_is_a_period_but_no_finding(tmp_path):
    bursts = stalling(np.random.default_rng(0), 4, 0.2, 200, 0.03)
    job = study(tmp_path, 200, gpu(90, memory=70_000, pcie_tx_mib_s=5000 * bursts, pcie_rx_mib_s=20))
    (period,) = job["periods"]
    assert (period["series"], period["stall_s"], job["findings"]) == ("pcie", None, [])
    assert (period["period_s"], period["transfer_pct"]) == pytest.approx((4, 20), rel=0.05)


@pytest.mark.parametrize("stalls", [True, False])
def test_the_networks_readings_show_in_slow_periods(stalls, tmp_path):
    sending = stalling(np.random.default_rng(0), 60, 0.25, 1200)
    sent = [round(2**20 * 200 * part.sum()) for part in sending.reshape(-1, 30)]
    traffic = table("traffic", [((T0 + 3 * n) * 1000, (T0 + 3 * n + 3) * 1000, b, 0, 0, 0) for n, b in enumerate(sent)])
    (period,) = study(tmp_path, 1200, gpu(90 - 80 * sending * stalls), traffic=traffic)["periods"]
    assert (period["series"], period["transfer"]) == ("sm" if stalls else "network", "network")
    assert period["period_s"] == pytest.approx(60, rel=0.02)


def test_a_monitor_searches_each_hour_of_a_job_once_and_periods_outlast_the_samples(tmp_path):
    store, hours = tmp_path / "store", 11
    values = 80 * (1 - stalling(np.random.default_rng(0), 2, 0.25, hours * HOUR, 0.02))

    def deliver(first, last):
        part = gpu(values[first * 36_000 : last * 36_000])
        fill(
            store,
            recording(1, (20 + first) * HOUR, (last - first) * HOUR, [part], job_start_s=20 * HOUR),
            jobs_go_on=True,
        )
        return query_store("SELECT searched_s / 3600 AS h FROM periods ORDER BY start", store=store)["h"].to_list()

    assert (deliver(0, 8), deliver(8, 10), deliver(10, 11)) == ([], [6], [6])
    running = run_json("job", 1, store)["periods"]
    for _ in range(2):
        fill(store, recording(2, 31 * HOUR, 60, [gpu(50)]), jobs_go_on=True)
    assert query_store("SELECT * FROM periods", store=store).select(pl.sum("searched_s")).item() == hours * HOUR
    for path in store.glob("nodes/*/samples/*/*"):
        path.unlink()
    assert run_json("job", 1, store)["periods"] == running
    assert running[0]["stall_gpu_hours"] == pytest.approx(hours / 4, rel=0.01)


def test_one_gpu_of_four_that_stalls_is_found(tmp_path):
    random = np.random.default_rng(0)
    stalls = [0, 0, stalling(random, 3, 0.3, 360, 0.02), 0]
    job = study(tmp_path, 360, *(gpu(measured(random, np.full(3600, 85) - 80 * s, 2, 0)) for s in stalls))
    (period,) = job["periods"]
    assert (period["period_s"], period["stall_gpu_hours"]) == pytest.approx((3, 0.03 * 80 / 85), rel=0.05)
    assert period["timing"] is None


def test_a_gpu_lags_whose_short_stall_comes_as_the_others_ends(tmp_path):
    starts = cycle_starts(np.random.default_rng(0), 3, 360, 0.02)
    waiting, lagging = covered(starts, 1.5, 360), covered(starts + 1.35, 0.15, 360)
    (period,) = study(tmp_path, 360, *(gpu(85 - 80 * s) for s in (waiting, waiting, lagging, waiting)))["periods"]
    assert (period["timing"], period["lagging_gpu_index"]) == ("one_lags", 2)


def test_a_period_that_changes_halfway_is_not_averaged(tmp_path):
    random = np.random.default_rng(0)
    stalled = np.concatenate([stalling(random, period_s, 0.3, 900, 0.02) for period_s in (2, 5)])
    (period,) = study(tmp_path, 1800, gpu(measured(random, 85 - 80 * stalled, 2, 0)))["periods"]
    assert (period["period_s"], period["periodic_pct"]) == pytest.approx((5, 50), rel=0.03)


@pytest.mark.parametrize("period_s", [0.22, 0.25, 0.3, 1 / 3, 0.35, 0.37])
@pytest.mark.parametrize("jitter", [0, 0.03])
def test_a_cycle_too_fast_to_follow_does_not_pose_as_its_multiple(period_s, jitter):
    values = 85 - 80 * stalling(np.random.default_rng(0), period_s, 0.3, 300, jitter)
    assert periods_found(values.astype(np.float32)) == []


def test_a_sparkline_of_steady_cycles_is_flat():
    values = pl.Series([0, 100, 100] * 333)
    assert set(sparkline(pl.Series(range(999)), values, 999, 100, 41)) == {"▆"}


def test_periods_of_the_first_format_open():
    (period,) = run_json("job", 1, CAPTURES / "format-1/periodic")["periods"]
    assert (period["period_s"], period["lagging_gpu_index"]) == (pytest.approx(3, rel=0.01), 1)
