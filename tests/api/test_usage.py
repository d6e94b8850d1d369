"""`fallow usage`, against sums worked out by hand and against the report."""

import random
import re
import stat
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from helpers.collections import write_collection
from helpers.standin.stores import fill, gpu, recording
from helpers.support import (
    CAPTURES,
    HOUR,
    T0,
    jobstats,
    refusal,
    run,
    run_json,
    sacct_row,
    seeds,
    undocumented,
    write_sacct,
)

import fallow
from fallow.formats.collection import QOS

DAY = 24 * HOUR
KEYS = {"user": "User", "account": "Account", "partition": "Partition", "qos": "QOS"}


def by_name(rows, column):
    return {row["name"]: row[column] for row in rows}


def generated(seed):
    rng, rows = random.Random(seed), []
    for nth in range(1, 301):
        gpus, busy = rng.choice([0, 1, 4]), rng.choice([0, 25, 100])
        names = {field: f"{field.lower()}{rng.randrange(3)}" for field in KEYS.values()}
        more = {"AllocTRES": f"billing={5 * gpus + 1},cpu=2,gres/gpu={gpus},node=1"}
        more["AdminComment"] = jobstats([busy] * gpus, 9000) if gpus else ""
        row = sacct_row(
            nth, rng.randrange(80 * DAY), rng.randrange(2 * DAY), rng.randrange(1, 9 * DAY), **names, **more
        )
        rows.append((row, gpus, busy))
    return rows


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_every_group_and_month_equals_a_sum_by_hand_from_a_log_and_from_a_store(seed, tmp_path):
    rows, zone = generated(seed), ZoneInfo(["UTC", "Asia/Kolkata", "America/Los_Angeles"][seed % 3])
    log = write_sacct(tmp_path / "log", [row for row, *_ in rows])
    run("import", log, "--store", tmp_path / "store")
    months = [datetime(2025 + month // 12, month % 12 + 1, 1, tzinfo=zone) for month in range(11, 17)]
    for key in (*KEYS, "month"):
        jobs, hours, wasted, billed, waited = (Counter() for _ in range(5))
        for row, gpus, busy in rows:
            for first, last in pairwise(months):
                name, edges = row[KEYS[key]] if key in KEYS else f"{first:%Y-%m}", (first.timestamp(), last.timestamp())
                inside = max(0, min(row["End"], edges[1]) - max(row["Start"], edges[0])) / HOUR
                arrives = edges[0] <= row["Submit"] < edges[1]
                jobs[name] += arrives
                waited[name] += arrives * (row["Start"] - row["Submit"])
                hours[name] += gpus * inside
                wasted[name] += gpus * inside * (1 - busy / 100)
                billed[name] += (5 * gpus + 1) * inside
        for source in (log, tmp_path / "store"):
            found = run_json("usage", source, "--by", key, "--timezone", zone.key)
            assert by_name(found, "jobs") == {name: jobs[name] for name in jobs + billed}
            for column, sums in (("gpu_hours", hours), ("wasted_gpu_hours", wasted), ("billing_su", billed)):
                assert +Counter(
                    by_name(found, column) | {row["name"]: 0 for row in found if not row[column]}
                ) == pytest.approx(+sums)
            means = {name: waited[name] / jobs[name] if jobs[name] else None for name in jobs + billed}
            assert by_name(found, "mean_wait_s") == pytest.approx(means)
    assert not undocumented(found)


def test_the_most_wasteful_come_first_and_agree_with_the_report(tmp_path):
    source = (
        CAPTURES / "uni/jobs.txt.gz",
        "--cluster",
        CAPTURES / "uni/slurm.conf",
        "--since",
        "2026-11-01",
        "--until",
        "2026-11-08",
    )
    study, rows = run_json("report", *source, "--out", tmp_path / "r.html"), run_json("usage", *source)
    assert [row["name"] for row in rows[:5]] == [row["name"] for row in study["efficiency"]["by_user"][:5]]
    assert by_name(rows, "gpu_hours") == pytest.approx(by_name(study["by_user"], "hours"))
    assert by_name(rows, "mean_wait_s") == pytest.approx(by_name(study["by_user"], "mean_wait_s"))
    assert by_name(rows, "jobs") == by_name(study["by_user"], "jobs")
    waits = by_name(run_json("usage", *source, "--by", "partition"), "mean_wait_s")
    assert by_name(study["by_partition"], "mean_wait_s")["h100"] == pytest.approx(waits["h100"])
    assert set(by_name(run_json("usage", *source, "--by", "gpu_type"), "jobs")) == {"a100", "h100"}


def steady(path, days):
    """Ann holds 1 GPU all January and 2 from then on, and wastes half and then a quarter."""
    rows = [
        sacct_row(day + 1, day * DAY, 0, DAY, gpus, User="ann", AdminComment=jobstats([busy] * gpus, 9000))
        for day in range(days)
        for gpus, busy in [(1, 50) if day < 31 else (2, 75)]
    ]
    return write_collection(path, 0, days * DAY, [*rows, rows[40] | {"JobID": 999, "User": "bob"}], {"g1": 4})


def test_each_row_has_its_change_from_the_period_before(tmp_path):
    source = steady(tmp_path / "c.zip", 70)
    ann, bob = run_json("usage", source, "--since", "2026-02-01", "--until", "2026-03-01")
    assert (ann["gpu_hours"], ann["previous_gpu_hours"], ann["gpu_hours_change_pct"]) == pytest.approx(
        (1344, 744, 100 * (1344 / 744 - 1))
    )
    assert (ann["wasted_pct"], ann["previous_wasted_pct"]) == (25, 50)
    assert (bob["previous_gpu_hours"], bob["gpu_hours_change_pct"]) == (0, None)
    week = run("usage", source, "--since", "2026-02-01", "--until", "2026-02-08").stdout
    assert "change from 2026-01-25 to 2026-02-01" in week and re.search(r"ann +7 +336 \(\+100%\) +84 \(0%\)", week)


def test_a_part_of_a_period_is_not_compared_with_a_whole_one(tmp_path):
    source = steady(tmp_path / "c.zip", 70)
    months = run_json("usage", source, "--by", "month")
    assert [row["gpu_hours_change_pct"] for row in months] == [None, pytest.approx(100 * (1392 / 744 - 1)), None]
    assert [row["previous_wasted_pct"] for row in months] == [None, 50, 25]
    early = "usage", source, "--since", "2026-01-10", "--until", "2026-01-30"
    assert run_json(*early)[0]["previous_gpu_hours"] is None and "totals are not compared" in run(*early).stderr


def test_measuring_more_of_the_hours_is_no_rise_in_waste(tmp_path):
    summaries = {day: jobstats([50], 9000) if day >= 6 else "" for day in range(14)}
    rows = [sacct_row(day + 1, day * DAY, 0, DAY, AdminComment=summary) for day, summary in summaries.items()]
    source = write_collection(tmp_path / "c.zip", 0, 14 * DAY, rows, {"g1": 4})
    (week,), (days,) = (run_json("usage", source, "--since", T0 + day * DAY) for day in (7, 11))
    assert (week["wasted_gpu_hours_change_pct"], week["previous_wasted_pct"]) == (None, 50)
    assert days["wasted_gpu_hours_change_pct"] == week["gpu_hours_change_pct"] == 0


def test_a_store_that_is_a_day_behind_shows_no_fall(tmp_path):
    rows = [sacct_row(day + 1, day * DAY, 0, DAY) for day in range(20)]
    week = "usage", write_collection(tmp_path / "c.zip", 0, 20 * DAY, rows, {"g1": 4}), "--since", T0 + 14 * DAY - HOUR
    assert run_json(*week)[0]["gpu_hours_change_pct"] == pytest.approx(0)
    assert run_json(*week, "--until", T0 + 21 * DAY - HOUR)[0]["gpu_hours_change_pct"] is None


def test_a_hole_in_the_log_is_named_in_the_terminal_and_in_each_statement(tmp_path):
    assert "seems to lack 13 days" in run("usage", CAPTURES / "record/gap13d.txt.gz", "--out", tmp_path).stderr
    assert {"The records lack 13 days" in path.read_text() for path in tmp_path.iterdir()} == {True}


def test_the_period_that_is_shown_is_the_one_that_is_summed():
    source = CAPTURES / "uni/jobs.txt.gz"
    whole = fallow.summarise_usage(source)
    again = fallow.summarise_usage(source, where=fallow.Filter(whole.since, whole.until))
    assert again.rows["gpu_hours"].sum() == pytest.approx(whole.rows["gpu_hours"].sum())


def test_sql_leaves_out_what_usage_does(tmp_path):
    runaway = sacct_row(1, run=200 * HOUR, TimelimitRaw=120, State="RUNNING", End="Unknown")
    log = write_sacct(tmp_path / "log", [runaway, sacct_row(2, State="REVOKED"), sacct_row(3)])
    run("import", log, "--store", tmp_path / "store")
    found = run_json("sql", "SELECT gpu_hours FROM jobs ORDER BY job_id", "--store", tmp_path / "store")
    assert [row["gpu_hours"] for row in found] == [2, None, 1]
    assert run_json("usage", tmp_path / "store")[0]["gpu_hours"] == 3


def test_samples_give_waste_and_energy_and_are_cut_at_the_periods_edge(tmp_path):
    """An idle GPU draws 70 W, and one with half its SMs at work 270 W."""
    store = fill(tmp_path / "store", recording(1, 0, 1200, [gpu([0] * 6000 + [50] * 6000)]))
    rows = [sacct_row(1, run=1200, NodeList="g1"), sacct_row(2, User="u2", NodeList="g2", State="FAILED")]
    run("import", write_sacct(tmp_path / "log", rows), "--store", store)
    measured, other = run_json("usage", store)
    assert (measured["wasted_gpu_hours"], measured["energy_kwh"]) == pytest.approx((1 / 6, 0.34 / 6))
    assert (other["wasted_gpu_hours"], other["energy_kwh"], other["lost_gpu_hours"]) == (None, None, 1)
    later = by_name(run_json("usage", store, "--since", T0 + 600), "energy_kwh")
    assert later == {"u1": pytest.approx(0.27 / 6), "u2": None}
    assert by_name(run_json("usage", store, "--by", "gpu_type"), "jobs") == {"NVIDIA H100 80GB HBM3": 1, None: 1}
    query = (
        "SELECT user AS name, sum(gpu_hours) AS gpu_hours, sum(energy_kwh) AS energy_kwh "
        "FROM jobs GROUP BY user ORDER BY name"
    )
    assert run_json("sql", query, "--store", store)[0] == pytest.approx(
        {name: measured[name] for name in ("name", "gpu_hours", "energy_kwh")}
    )
    assert run_json("sql", "SELECT * FROM usage_by_user", "--store", store) == [
        row | {"cluster": None} for row in (measured, other)
    ]


def test_billing_is_slurms_own_times_the_usage_factor(tmp_path):
    rows = [
        sacct_row(nth, QOS=qos, AllocTRES="billing=30,cpu=1,gres/gpu=1") for nth, qos in enumerate(("normal", "low"), 1)
    ]
    source = write_collection(tmp_path / "c.zip", 0, DAY, rows, {"g1": 4}, more={QOS: b"Name|UsageFactor\nlow|0.25\n"})
    assert by_name(run_json("usage", source, "--by", "qos"), "billing_su") == {"normal": 30, "low": 7.5}


def test_a_job_that_is_requeued_into_the_next_month_counts_once(tmp_path):
    rows = [sacct_row(1, 31 * DAY - HOUR, State="PREEMPTED"), sacct_row(1, 31 * DAY + 5)]
    run("import", write_collection(tmp_path / "c.zip", 0, 40 * DAY, rows, {"g1": 4}), "--store", tmp_path / "store")
    found = run_json("usage", tmp_path / "store", "--by", "month")
    assert [(row["jobs"], row["gpu_hours"], row["preempted_gpu_hours"]) for row in found] == [(1, 1, 1), (0, 1, 0)]


def test_each_account_gets_a_closed_statement_with_nothing_of_the_others(tmp_path):
    accounts = ("bio", "../up", "<b>x</b>")
    rows = [sacct_row(n, gpus=n, Account=name, User=f"user{n}", State="FAILED") for n, name in enumerate(accounts, 1)]
    run("usage", write_sacct(tmp_path / "log", rows), "--out", tmp_path / "out")
    pages = {path: path.read_text() for path in tmp_path.rglob("*.html")}
    assert {path.parent.name for path in pages} == {"out"} and not any("<b>x</b>" in page for page in pages.values())
    assert sorted(set(re.findall(r"user\d", page)).pop() for page in pages.values()) == ["user1", "user2", "user3"]
    assert all(len(set(re.findall(r"user\d", page))) == 1 for page in pages.values())
    assert not any(path.stat().st_mode & stat.S_IROTH for path in (tmp_path / "out", *pages))


def test_a_parent_account_has_a_statement_that_covers_its_children(tmp_path):
    source = CAPTURES / "busy-site/busy-site-account-tree.zip"
    usage = fallow.summarise_usage(source, by="account")
    assert sorted(path.stem for path in fallow.write_statements(usage, tmp_path)) == [
        "bio",
        "chem",
        "ml",
        "phys",
        "science",
    ]
    jobs = dict(usage.rows["name", "jobs"].rows())
    assert f"{jobs['bio'] + jobs['chem']} jobs" in (tmp_path / "science.html").read_text()
    run("usage", source, "--account", "science,bio", "--out", tmp_path / "both")
    assert f"{jobs['bio'] + jobs['chem']} jobs" in (tmp_path / "both/science.html").read_text()
    only_bio = fallow.summarise_usage(
        source, where=fallow.Filter(accounts="bio", since=datetime(2026, 1, 1, tzinfo=UTC))
    )
    assert [path.stem for path in fallow.write_statements(only_bio, tmp_path)] == ["bio"]


def test_what_cannot_be_answered_is_said(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1)])
    assert "No job matches --user" in run("usage", log, "--user", "nobody").stderr
    assert run_json("usage", log, "--since", "2027-01-01") == []
    assert "does not give each job's qos" in run("usage", log, "--by", "qos").stderr
    assert "does not say when jobs ran" in refusal("usage", CAPTURES / "slurm-24.11/sacct-default.txt")
    assert "is a file" in refusal("usage", log, "--out", log)
