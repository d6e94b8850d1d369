"""The order of jobs that is learned from a log, and what a fit says when it is not good."""

from datetime import UTC, datetime

import pytest
from helpers.busy_log import CLUSTER, OPTIONS, scheduled, submissions
from helpers.sites import runner_for
from helpers.support import FULL, HOUR, T0, public, run, run_json, sacct_row, write_sacct

import fallow
from fallow.replay.calibration.recorded_priority import with_recorded_priority

DAY = 24 * HOUR
AGE, HIGH = 2000, 1000


@pytest.fixture
def prioritised(tmp_path):
    """Pairs of like jobs on a site where age gives AGE points in a day and a QOS gives HIGH. The log has no QOS."""
    rows = submissions(3, 700, load=0.42)
    rows = [row | {"JobID": 2 * row["JobID"] + twin} for row in rows for twin in (0, 1)]
    for row in rows:
        row["QOS"] = "high" if int(row["User"][5:]) % 3 == 0 else "normal"
    (tmp_path / "conf").write_text(
        f"PriorityType=priority/multifactor\nPriorityWeightAge={AGE}\nPriorityMaxAge=1-0\nPriorityWeightQOS={HIGH}\n"
    )
    (tmp_path / "qos").write_text("Name|Priority\nnormal|0\nhigh|1\n")
    scheduled(rows, tmp_path / "log", files=[tmp_path / "conf", tmp_path / "qos"])
    for row in rows:
        row["Priority"] = 1 + HIGH * (row.pop("QOS") == "high") + AGE * min(DAY, row["Start"] - row["Submit"]) // DAY
    return rows


def learned(rows, path):
    runner = runner_for(write_sacct(path, rows), OPTIONS)
    return with_recorded_priority(runner.today, runner.baseline.split)


def test_the_sites_order_is_learned_from_its_priorities(prioritised, tmp_path):
    command = "simulate", write_sacct(tmp_path / "log", prioritised), *CLUSTER, "--policy", "slurm"
    result, plain = run_json(*command), run_json(*command, "--no-calibrate")
    assert result["model"]["inferred"]["recorded_priority"]
    assert (result["fit"]["grade"], result["fit"]["earlier_grade"]) == ("good", "good")
    fits = result["fit"], plain["fit"]
    errors = [abs(fit["replayed"]["median_wait_s"] / fit["recorded"]["median_wait_s"] - 1) for fit in fits]
    assert 2 * errors[0] < errors[1]


def test_age_is_taken_out_by_a_weight_that_only_the_earlier_half_decides(prioritised, tmp_path):
    found = learned(prioritised, tmp_path / "log")
    points = found.jobs["recorded_priority"]
    high_in_age_s = (
        (points.quantile(0.9) - points.quantile(0.1)) * found.scheduling.max_age_s / found.scheduling.weight_age
    )
    assert high_in_age_s == pytest.approx(HIGH / AGE * DAY, rel=0.05)
    for row in prioritised[len(prioritised) // 2 + 2 :]:
        row["Priority"] += row["Start"] - row["Submit"]
    assert learned(prioritised, tmp_path / "log").scheduling == found.scheduling


def test_priorities_that_only_count_down_say_nothing(prioritised, tmp_path):
    assert learned([row | {"Priority": 10**9 - row["JobID"]} for row in prioritised], tmp_path / "log") is None


def test_priorities_are_not_used_if_their_age_cannot_be_taken_out(prioritised, tmp_path):
    unpaired = [row | {"Priority": 1 + (row["Start"] - row["Submit"]) // 60} for row in prioritised[::14]]
    assert learned(unpaired, tmp_path / "log") is None


def test_a_poor_fit_names_the_partition_the_time_and_the_missing_input(tmp_path):
    """The nodes of one partition were down on the fourth day, and the log does not say so."""
    (tmp_path / "conf").write_text(
        "ClusterName=lab\nNodeName=n[1-2] CPUs=8 Gres=gpu:4\nPartitionName=gpu Nodes=n1\nPartitionName=big Nodes=n2\n"
    )
    rows = []
    for nth in range(7 * 24):
        wait_s = 4 * DAY - nth * HOUR + nth * 60 if 3 * 24 <= nth < 4 * 24 else 0
        rows += [sacct_row(2 * nth, nth * HOUR, 0, 1800, User=f"u{nth % 5}")]
        rows += [sacct_row(2 * nth + 1, nth * HOUR, wait_s, 1800, User=f"u{nth % 5}", Partition="big")]
    command = "simulate", write_sacct(tmp_path / "log", rows), "--cluster", tmp_path / "conf", "--policy=slurm"
    fit = run_json(*command, "--no-calibrate")["fit"]
    assert {row["name"]: row["grade"] for row in fit["by_partition"]} == {"gpu": "good", "big": "poor"}
    found = fit["divergence"]
    assert (fit["grade"], found["partition"], found["missing"]) == ("poor", "big", "down_time")
    since, until = (datetime.fromisoformat(found[edge]).timestamp() - T0 for edge in ("since", "until"))
    assert 3 * DAY < since < until < 4.2 * DAY
    assert run_json(*command[:-1], "--policy=fcfs")["fit"]["divergence"] is None
    assert "input is down time or reservations" in " ".join(run(*command, "--no-calibrate").stdout.split())


def test_a_shutdown_that_jobs_waited_for_becomes_maintenance(tmp_path):
    (tmp_path / "held").write_text(
        f"Name|Flags|NodeName|TRES|TimeStart|TimeEnd\nm|MAINT|node[1-6]|cpu=6|{T0 + 3 * DAY}|{T0 + 4 * DAY}\n"
    )
    log = scheduled(submissions(1, 1500, load=0.5), tmp_path / "log", files=[tmp_path / "held"])
    result = run_json("simulate", log, *CLUSTER, "--policy", "slurm")
    capacity = [row["capacity"] for row in result["model"]["inferred"]["daily_capacity"]]
    assert capacity[3] <= 2 and min(capacity[5:]) == 24
    assert result["mean_wait_s"] == pytest.approx(result["recorded_mean_wait_s"], rel=0.15)


@pytest.mark.parametrize("month", [4, 7] if FULL else [7])
def test_pegasus_fits_within_a_quarter_in_mid_2020(month):
    quarter = fallow.Filter(*(datetime(2020, own, 1, tzinfo=UTC) for own in (month, month + 3)))
    cluster, log = fallow.ClusterOptions(nodes=164, cpus_per_node=40), public("logs/pegasus-2019-2020.csv.gz")
    fit = fallow.simulate_policy(log, policy="slurm", cluster=cluster, where=quarter).fit
    assert fit.grade != "poor" and fit.replayed.mean_wait_s == pytest.approx(fit.recorded.mean_wait_s, rel=0.25)
