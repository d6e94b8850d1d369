"""Choosing a change, writing it down, and judging it afterwards."""

import json
import os
import re
import shutil
from datetime import UTC, datetime

import polars as pl
import pytest
from helpers.busy_log import CLUSTER, OPTIONS, model_starts, scheduled, submissions
from helpers.sites import PLAIN, changes, options, runner_for
from helpers.support import FULL, HOUR, ROOT, T0, public, refusal, run, run_json, sacct_row, undocumented, write_sacct

import fallow
from fallow.model.jobs.waits import WaitStats
from fallow.recommend.evaluation.equivalents import Equivalent, equivalent_capacity
from fallow.recommend.evaluation.outcome import Outcome, harm
from fallow.replay.run import replay


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return scheduled(submissions(1), tmp_path_factory.mktemp("busy") / "log")


@pytest.fixture(scope="module")
def advice(log):
    result = run("recommend", log, *options(log.parent, PLAIN), "--out", log.parent / "advice")
    return json.loads((log.parent / "advice/recommendation.json").read_text()), log.parent / "advice", result.stdout


def test_the_winner_comes_first_with_figures_that_agree(advice):
    record, _, shown = advice
    baseline, (best, *others) = record["baseline"], record["scenarios"]
    assert (record["reason"], record["best"], best["kind"], best["basis"]) == (
        "gain",
        best["name"],
        "scheduling",
        "simulated",
    )
    low, high = best["mean_wait_change_range_pct"]
    assert low <= best["mean_wait_change_pct"] <= high < 0
    assert f"{-max(best['mean_wait_change_pct'], best['change_from_record_pct'] or -100):.0f}% less waiting" in shown
    assert best["mean_wait_s"] / baseline["mean_wait_s"] == pytest.approx(1 + best["mean_wait_change_pct"] / 100)
    for groups in (best["by_user"], best["by_size"]):
        for column, side in (("mean_wait_s", best), ("baseline_mean_wait_s", baseline)):
            assert sum(row["jobs"] * row[column] for row in groups) == pytest.approx(side["jobs"] * side["mean_wait_s"])
    assert best["used_pct"] == pytest.approx(baseline["used_pct"], abs=2) and "adds no GPU-hours" in " ".join(
        shown.split()
    )
    assert [scenario["capacity"] for scenario in others if scenario["kind"] == "capacity"] == [28]
    assert {"jobs", "p99_wait_s", "mean_bounded_slowdown", "engine_s", "warnings"} <= set(best)


def test_the_learned_predictor_lies_between_the_limit_and_the_truth(advice):
    errors = {row["predictor"]: row["typical_error_factor"] for row in advice[0]["predictors"]}
    assert errors["exact"] == 1 < errors["learned"] < errors["last-two"] < errors["limit"]


def test_the_ranking_table_fits_80_columns(advice):
    (header,) = (line for line in advice[2].splitlines() if line.endswith("headroom"))
    assert len(header) <= 80


def test_the_headroom_is_load_that_really_fits(advice, log):
    baseline, best = advice[0]["baseline"], advice[0]["scenarios"][0]
    runner = runner_for(log, OPTIONS)
    changed = changes(**best["change"]).apply(runner.today.counting_from(runner.baseline.split), runner.earlier)
    room = best["headroom"]["load_pct"] / 100

    def strain(load):
        stats = replay(changed.loaded(load)).stats()
        return max(stats.mean_wait_s / baseline["mean_wait_s"], stats.p95_wait_s / baseline["p95_wait_s"])

    assert room > 0.01 and strain(1) < 1 < strain(1 + room + 0.05) and strain(1 + room) == pytest.approx(1, abs=0.2)
    assert best["headroom"]["used_pct"] == pytest.approx(best["used_pct"] * (1 + room), abs=2)


def test_the_equivalent_capacity_is_read_off_the_curve():
    waits = {100: 999, 110: 99, 120: 9}
    assert equivalent_capacity(1000**0.5 - 1, waits) == Equivalent(pytest.approx(15), pytest.approx(15), False)
    assert equivalent_capacity(1, waits).at_least and equivalent_capacity(999, waits) is None


@pytest.mark.full
def test_the_choice_does_not_depend_on_the_later_half_or_the_cores(advice, log, tmp_path, monkeypatch):
    rows = submissions(1)
    for row in rows[len(rows) // 2 + 20 :]:
        row["ElapsedRaw"] = row["ElapsedRaw"] * 9 // 10
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    other = run_json("recommend", scheduled(rows, tmp_path / "log"), *options(tmp_path, PLAIN), "--out", tmp_path / "a")
    chosen, again = (
        {s["name"]: pct for s in found["scenarios"] if (pct := s["earlier_mean_wait_change_pct"]) is not None}
        for found in (advice[0], other)
    )
    assert again == chosen and len(chosen) > 10
    assert other["first_choice"] == advice[0]["first_choice"]
    assert other["baseline"]["mean_wait_s"] < advice[0]["baseline"]["mean_wait_s"]


def test_the_folder_holds_what_the_note_names(advice):
    record, folder, _ = advice
    note = (folder / "NOTE.md").read_text()
    assert set(re.findall(r"[\w-]+\.(?:tsv|txt|json|sh)|slurm-changes.conf|fallow.lua", note)) <= {
        file.name for file in folder.iterdir()
    }
    assert all(f"## {heading}\n" in note for heading in ("Expected gain", "Risks", "Apply", "Undo"))
    assert len(note.split()) < 800 and "user-" not in note
    assert all(line in note for line in record["configuration"]["lines"])
    assert (folder / "job_submit-lines.txt").read_text().count("\n") == 2


def test_the_json_is_as_documented(advice):
    assert undocumented(advice[0]) == set()


def test_more_hardware_goes_where_jobs_wait(log, tmp_path):
    nodes = "NodeName=a[1-30] CPUs=8 Gres=gpu:8 Partitions=idle\nNodeName=b[1-6] CPUs=8 Gres=gpu:4 Partitions=gpu\n"
    (tmp_path / "nodes").write_text(nodes)
    study = run_json("report", log, "--cluster", tmp_path / "nodes", "--out", tmp_path / "r.html")
    more = next(scenario for scenario in study["comparison"]["scenarios"] if scenario["kind"] == "capacity")
    assert more["capacity"] == 264 + 4 * 4 and more["mean_wait_change_pct"] < -80


@pytest.mark.full
def test_a_log_without_starts_gets_advice_with_a_caveat(tmp_path):
    rows = [{name: value for name, value in row.items() if name not in ("Start", "End")} for row in submissions(1)]
    study = run_json("report", write_sacct(tmp_path / "log", rows), *CLUSTER, "--out", tmp_path / "r.html")
    assert study["comparison"]["best"] and "records no waits" in study["comparison"]["baseline"]["warnings"][0]


def test_compare_gives_no_verdict_on_a_log_whose_error_drifts(tmp_path):
    given = [
        "--since",
        "1997-06-01",
        "--compare",
        "1997-07-01",
        "--until",
        "1997-08-01",
        "--out",
        tmp_path / "r.html",
    ]
    assert run_json("report", public("logs/KTH-SP2-1996.swf.gz"), *given)["delivery"]["verdict"] == "unclear"


def outcome(mean=1000, p99=9000, longest=20_000, per_user=1000, wide=4000):
    sizes = pl.DataFrame({"class": [0, 1, 2, 3], "jobs": [900, 94, 5, 4], "mean_wait_s": [500, 500, wide, wide]})
    return Outcome(WaitStats(1003, mean, 0, 0, p99, longest, 1, per_user), None, 0, sizes, sizes, sizes)


def test_a_gain_that_hurts_is_refused():
    hurts = {
        "size_class": {"wide": 6100},
        "longest_wait": {"longest": 41_000},
        "tail": {"p99": 11_000},
        "users": {"per_user": 1001},
    }
    assert all(harm(outcome(), outcome(mean=500, **worse)) == name for name, worse in hurts.items())
    assert harm(outcome(), outcome(500, 10_000, 39_000, 1000, 5900)) is None


@pytest.mark.parametrize(
    ("rows", "reason", "said"),
    [
        (lambda: submissions(1, 150), "too_few_jobs", "too short"),
        (lambda: [sacct_row(n, submit=n) for n in range(400)], "too_short", "too short"),
        (lambda: submissions(1, 400, load=0.1), "no_waiting", "no queue to shorten"),
        # Jobs that are all alike wait as long in any order.
        (
            lambda: [sacct_row(n, submit=n // 18 * 4 * HOUR, gpus=4, TimelimitRaw=60) for n in range(600)],
            "no_clear_gain",
            "No change to scheduling was shown",
        ),
    ],
)
def test_a_log_that_supports_no_advice_gets_a_sentence(rows, reason, said, advice, tmp_path):
    out = shutil.copytree(advice[1], tmp_path / "advice")
    shown = run("recommend", scheduled(rows(), tmp_path / "log"), *CLUSTER, "--out", out).stdout
    record = json.loads((out / "recommendation.json").read_text())
    assert (record["reason"], record["best"], bool(record["scenarios"])) == (reason, None, reason == "no_clear_gain")
    assert said in " ".join(shown.split()) and said in (out / "NOTE.md").read_text()
    assert sorted(file.name for file in out.glob("*.*")) == ["NOTE.md", "recommendation.json", "undo-1.txt"]
    assert reason == "no_clear_gain" or {file.name for file in out.glob("*/*/*")} == {"undo-1.txt"}


def test_a_spent_budget_is_said(log, tmp_path):
    record = run_json("recommend", log, *CLUSTER, "--budget", "1ms", "--out", tmp_path / "advice")
    assert (record["reason"], record["scenarios"]) == ("out_of_time", []) and "--budget" in record["warnings"][0]


def test_other_files_are_never_replaced(log, tmp_path):
    (tmp_path / "fallow.lua").write_text("edited")
    assert "fallow.lua that is not from" in refusal("recommend", log, "--out", tmp_path)
    assert "is a file" in refusal("recommend", log, "--out", log)
    assert "--budget" in refusal("recommend", log, "--budget", "soon", "--out", tmp_path / "new")
    assert "--refresh" in refusal("recommend", log, "--refresh", "1s", "--out", tmp_path / "new")
    assert "version of Slurm" in refusal("recommend", log, "--slurm-version", "new", "--out", tmp_path / "new")
    assert [file.name for file in tmp_path.iterdir()] == ["fallow.lua"]


def test_a_report_keeps_to_its_replays_and_hides_users(log, tmp_path):
    result = run("report", log, *CLUSTER, "--anonymize", "--out", tmp_path / "r.html", "--format", "json")
    comparison = json.loads(result.stdout)["comparison"]
    assert comparison["best"] and comparison["replays"] <= 36 and comparison["scenarios"][0]["by_user"]
    assert "user-" not in result.stdout + (tmp_path / "r.html").read_text().partition("<script>")[0]


def test_a_rough_fit_and_unmodelled_hours_stand_beside_every_gain(tmp_path):
    rows = submissions(1)
    starts = model_starts(rows, tmp_path / "log")
    slower = {row["JobID"]: (start := starts[row["JobID"]]) + (start - row["Submit"]) // 2 for row in rows}
    for row in rows:
        row["Reservation"] = "course" if row["JobID"] % 10 == 0 else ""
    log = scheduled(rows, tmp_path / "log", starts=slower)
    study = run_json("report", log, *CLUSTER, "--no-calibrate", "--out", tmp_path / "r.html")
    first_screen = (tmp_path / "r.html").read_text().partition('id="answers"')[2].partition("<nav")[0]
    for text in (first_screen, *(" ".join(scenario["warnings"]) for scenario in study["comparison"]["scenarios"])):
        assert "matches the record only roughly" in text and re.search(r"Reservations took \d\.\d% of the hours", text)


def test_another_baseline_is_what_gains_are_taken_against(log, tmp_path):
    command = "report", log, *CLUSTER, "--baseline", "fcfs", "--out", tmp_path / "r.html"
    assert [scenario["name"] for scenario in run_json(*command)["comparison"]["textbook"]] == ["slurm"]
    comparison = run_json(*command, "--textbook")["comparison"]
    fcfs = comparison["textbook"][0]
    assert comparison["baseline"]["name"] == fcfs["name"] == "fcfs"
    assert comparison["baseline"]["mean_wait_s"] == pytest.approx(fcfs["mean_wait_s"], rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("SchedulerType=sched/builtin", "SchedulerType=sched/backfill", "delivered"),
        ("SchedulerType=sched/backfill", "SchedulerType=sched/builtin", "worse"),
        ("SchedulerType=sched/backfill", "SchedulerType=sched/backfill", "unclear"),
    ],
)
def test_compare_tells_whether_a_change_delivered(old, new, verdict, tmp_path):
    rows = submissions(2, load=0.7)
    # The queue has drained by the time of the change.
    date = rows[700]["Submit"] + 90 * HOUR
    for row in rows[700:]:
        row |= {"Submit": row["Submit"] + 96 * HOUR, "Eligible": row["Eligible"] + 96 * HOUR}
    starts = {}
    for part, conf in ((rows[700:], new), (rows[:700], old)):
        (tmp_path / "conf").write_text(conf)
        starts |= model_starts(part, tmp_path / "log", files=[tmp_path / "conf"])
    given = [scheduled(rows, tmp_path / "log", starts=starts), *CLUSTER, "--out", tmp_path / "r.html"]
    delivery = run_json("report", *given, "--slurm-config", tmp_path / "conf", "--compare", date)["delivery"]
    assert undocumented(delivery) == set()
    assert (delivery["verdict"], delivery["recorded"]["jobs"], delivery["fit"]["grade"]) == (verdict, 800, "good")
    assert (
        f"Did the change of {datetime.fromtimestamp(date, UTC):%-d %b %Y} deliver?" in (tmp_path / "r.html").read_text()
    )
    assert run_json("report", *given, "--compare", rows[-9]["Submit"])["delivery"]["verdict"] == "too_few_jobs"
    assert run_json("report", *given, "--compare", T0 - HOUR)["delivery"]["verdict"] == "unclear"
    assert "no job arrived after" in refusal("report", *given, "--compare", "2030-01-01")


def test_compare_never_takes_the_new_settings_for_the_old(tmp_path):
    collection = ROOT / "tests/data/format-1/collection.zip"
    assert "from before the change" in refusal("report", collection, "--compare", "2026-01-01", "--out", tmp_path / "r")


def test_a_public_log_gets_a_large_gain():
    if FULL:
        best = fallow.recommend_changes(public("logs/KTH-SP2-filtered.swf.gz")).comparison.winner
    else:
        best = fallow.study_cluster(public("logs/KTH-SP2-filtered.swf.gz")).comparison.winner
    assert best.mean_wait_change_pct < -20 and best.slowdown_change_pct < -30 and best.p99_wait_change_pct < 20
