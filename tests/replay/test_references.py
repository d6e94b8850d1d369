"""The engine against schedules from independent simulators, on public logs."""

import polars as pl
import pytest
from helpers.support import public, run_json

KTH_EPOCH = 843_480_031


@pytest.mark.parametrize(
    ("options", "column"),
    [
        (["--policy", "fcfs"], "start_fcfs"),
        (["--policy", "easy"], "start_easy_batch"),
        (["--policy", "easy", "--estimate", "exact"], "start_easy_exact_batch"),
    ],
)
def test_every_kth_job_gets_the_reference_start(options, column, tmp_path):
    expected = pl.read_csv(public("oracle/kth_sp2_starts.csv.gz")).sort("job_id")
    result = run_json("simulate", public("logs/KTH-SP2-filtered.swf.gz"), *options, "--schedule", tmp_path / "s.csv")
    schedule = pl.read_csv(tmp_path / "s.csv").sort("job_id")
    assert schedule.columns == ["job_id", "submit", "start", "end"]
    assert result["jobs"] == schedule.height == 28_481
    assert (schedule["start"] - KTH_EPOCH).to_list() == expected[column].to_list()
    assert (schedule["end"] - schedule["start"]).to_list() == expected["run"].to_list()
    assert result["mean_wait_s"] == pytest.approx((expected[column] - expected["submit"]).mean())


@pytest.mark.parametrize(
    ("policy", "wait", "slowdown", "within"),
    [("easy", 6834.59, 92.688, 1e-5), ("conservative", 7310.55, 88.997, 0.03), ("easy++", 6235.85, 63.501, 0.03)],
)
def test_kth_means_match_the_references(policy, wait, slowdown, within):
    result = run_json("simulate", public("logs/KTH-SP2-filtered.swf.gz"), "--policy", policy)
    assert result["mean_wait_s"] == pytest.approx(wait, rel=within)
    assert result["mean_bounded_slowdown"] == pytest.approx(slowdown, rel=within)


@pytest.mark.parametrize(("quarter", "wait"), [("Q2", 289_741), ("Q4", 4255)])
def test_aaic_on_one_pool_matches_the_reference(quarter, wait):
    log = public(f"logs/aaicwl-2018{quarter}.csv.gz")
    result = run_json("simulate", log, "--nodes", 40, "--gpus-per-node", 8, "--placement", "pool")
    assert result["mean_wait_s"] == pytest.approx(wait, abs=1)
