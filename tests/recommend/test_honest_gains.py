"""No winner rests on the replay's own error, favours one user, or overrides the site's priorities unasked."""

import json
import re
from dataclasses import replace

import polars as pl
import pytest
from helpers.busy_log import CLUSTER, model_starts, scheduled, submissions
from helpers.sites import PLAIN, association_listing, changes, options, qos_listing, runner_on, saved
from helpers.support import CAPTURES, HOUR, public, run, run_json, undocumented

import fallow
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.policy import policy_change
from fallow.replay.changes.overriding import outranked

FAIR_SHARE = PLAIN + "PriorityWeightAge=1000\nPriorityWeightFairshare=12\n"


def recorded(folder, wait):
    """A log whose waits are `wait` of the model's."""
    rows = submissions(1)
    starts, submits = model_starts(rows, folder / "log"), {row["JobID"]: row["Submit"] for row in rows}
    starts = {job: submits[job] + round(wait(start - submits[job])) for job, start in starts.items()}
    return scheduled(rows, folder / "log", starts=starts)


def first_screen(page):
    return page.read_text().partition('id="answers"')[2].partition("<nav")[0]


def test_a_poor_fit_gets_no_winner_no_figure_and_no_configuration(tmp_path):
    given = [recorded(tmp_path, lambda wait_s: wait_s + 5 * HOUR), *options(tmp_path, PLAIN), "--no-calibrate"]
    record = run_json("recommend", *given, "--out", tmp_path / "advice")
    assert (record["fit"]["grade"], record["reason"], record["best"]) == ("poor", "poor_fit", None)
    assert (record["configuration"], record["shards"], record["scenarios"]) == (None, None, [])
    assert sorted(file.name for file in (tmp_path / "advice").iterdir()) == ["NOTE.md", "recommendation.json"]
    assert ["fallow collect" in record["remedies"][0], "--no-calibrate" in record["remedies"][1]] == [True, True]
    assert all(remedy in (tmp_path / "advice/NOTE.md").read_text() for remedy in record["remedies"])
    study = run_json("report", *given, "--out", tmp_path / "r.html")
    assert (study["comparison"]["reason"], study["comparison"]["scenarios"]) == ("poor_fit", [])
    assert not undocumented(study) and "less waiting" not in (tmp_path / "r.html").read_text()
    assert "No advice" in first_screen(tmp_path / "r.html") and "fallow collect" in first_screen(tmp_path / "r.html")


def test_where_the_replay_waits_longer_a_gain_counts_from_the_record(tmp_path):
    def comparison(share):
        log = recorded(tmp_path, lambda wait_s: share * wait_s)
        found = run_json("report", log, *CLUSTER, "--no-calibrate", "--out", tmp_path / "r.html")["comparison"]
        return found, found["scenarios"][0], (tmp_path / "r.html").read_text()

    found, best, shown = comparison(0.9)
    from_record = 100 * (best["mean_wait_s"] / found["fit"]["recorded"]["mean_wait_s"] - 1)
    assert found["best"] and best["change_from_record_pct"] == pytest.approx(from_record)
    assert best["mean_wait_change_pct"] + 2 < from_record < -5 and f"{-from_record:.1f}% less waiting" in shown
    # The same change on the same jobs, but it is credited with less.
    assert best["equivalent"]["extra"] < comparison(1)[1]["equivalent"]["extra"]
    found, best, shown = comparison(0.52)
    assert (found["fit"]["grade"], found["reason"], best["refused"]) == ("fair", "no_clear_gain", "record")
    assert best["mean_wait_change_pct"] < -10 and "less waiting" not in shown


@pytest.mark.full
def test_pegasus_is_promised_no_gain(tmp_path):
    quarter = ["--nodes=164", "--cpus-per-node=40", "--since=2020-07-01", "--until=2020-10-01"]
    found = run_json("report", public("logs/pegasus-2019-2020.csv.gz"), *quarter, "--out", tmp_path / "r.html")
    assert (found["comparison"]["reason"], found["comparison"]["best"]) == ("no_clear_gain", None)


@pytest.mark.full
def test_one_users_gain_on_aaic_is_no_winner():
    cluster = fallow.ClusterOptions(nodes=40, gpus_per_node=8)
    found = fallow.study_cluster(public("logs/aaicwl-2018Q4.csv.gz"), cluster=cluster).comparison
    lopsided = [s for s in found.scenarios if s.change and s.seems_to_gain and s.mean_user_wait_change_pct > 0]
    assert lopsided and all(scenario.refused for scenario in lopsided)
    assert found.winner is None or found.winner.mean_user_wait_change_pct <= 0


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fair")
    return scheduled(submissions(1), folder / "log", files=saved(folder, FAIR_SHARE))


# With this weight of age, a point is worth 10 minutes, and a head start of 4 hours 24 points.
AGE = PLAIN + "PriorityWeightAge=1008\n"
LEVELS = qos_listing(mid={"Priority": 9}, high={"Priority": 10})


@pytest.mark.parametrize(
    ("texts", "factors"),
    [
        ([AGE], []),
        ([AGE + "PriorityWeightFairshare=10000\n"], ["fair_share"]),
        ([AGE + "PriorityWeightFairshare=10000\n", association_listing(400)], []),
        ([AGE + "PriorityWeightFairshare=10000\n", association_listing(420)], ["fair_share"]),
        ([AGE + "PriorityWeightFairshare=10000\nPriorityFlags=NO_FAIR_TREE\n", association_listing()], ["fair_share"]),
        ([AGE + "PriorityWeightQOS=5000\n"], ["qos"]),
        ([AGE + "PriorityWeightQOS=5\n", qos_listing()], []),
        ([AGE + "PriorityWeightQOS=250\n", LEVELS], []),
        ([AGE + "PriorityWeightQOS=230\n", LEVELS], ["qos"]),
        ([AGE + "PriorityWeightQOS=230\nPriorityFlags=NO_NORMAL_QOS\n", LEVELS], []),
        ([AGE + "PriorityWeightPartition=40\nPartitionName=p Nodes=n1 PriorityJobFactor=2\n"], ["partition"]),
        ([AGE + "PriorityWeightJobSize=100\n"], ["size"]),
        ([AGE + "PriorityWeightJobSize=100\nPriorityFavorSmall=YES\n"], []),
        ([AGE + "PriorityType=priority/basic\nPriorityWeightFairshare=10000\n"], []),
    ],
)
def test_a_head_start_overrides_the_factors_whose_smallest_step_it_outweighs(texts, factors, log, tmp_path):
    assert outranked(changes(head_start_s=4 * HOUR), runner_on(log, tmp_path, *texts).earlier) == factors


def test_a_change_that_sets_no_priority_can_still_overtake_a_favoured_qos(tmp_path):
    rows = [row | {"QOS": "high" if row["JobID"] % 3 else "normal"} for row in submissions(1, 400)]
    runner = runner_on(scheduled(rows, tmp_path / "log"), tmp_path, AGE + "PriorityWeightQOS=5000\n", LEVELS)
    runner.run("", [Trial(earlier=True)])
    before = runner.outcome(Trial(earlier=True))

    def slower(name):
        waits = pl.col("mean_wait_s") + HOUR * (pl.col("name") == name)
        return policy_change(
            changes(user_cap=12), runner.earlier, before, replace(before, by_class=before.by_class.with_columns(waits))
        )

    assert slower("normal") is None and slower("gpu") is None
    assert (slower("high").overrides, slower("high").overtaken["name"].to_list()) == (("qos",), ["high"])


def test_under_fair_share_a_new_order_that_slows_a_user_is_a_change_of_policy(log, tmp_path):
    runner = runner_on(log, tmp_path, AGE + "PriorityWeightFairshare=10000\n", association_listing())
    runner.run("", [Trial(earlier=True)])
    before, tie_breaker = runner.outcome(Trial(earlier=True)), changes(head_start_s=4 * HOUR)
    waits = pl.col("mean_wait_s") + 9 * HOUR * (pl.col("name") == "user-3")
    after = replace(before, by_user=before.by_user.with_columns(waits))
    assert policy_change(tie_breaker, runner.earlier, before, before) is None
    assert policy_change(tie_breaker, runner.earlier, before, after).overrides == ("fair_share",)


def test_a_change_of_policy_is_listed_apart_and_wins_only_on_request(log, tmp_path):
    given, out = [log, *options(tmp_path, FAIR_SHARE)], tmp_path / "advice"
    shown = " ".join(run("recommend", *given, "--out", out).stdout.split())
    record, note = json.loads((out / "recommendation.json").read_text()), (out / "NOTE.md").read_text()
    apart = record["policy_changes"][0]
    assert (apart["kind"], apart["policy"]["overrides"], apart["policy"]["weights"]) == (
        "policy", ["fair_share"], {"fair_share": 12},
    )  # fmt: skip
    assert not any(scenario["policy"] for scenario in record["scenarios"]) and not undocumented(record)
    assert not any(line.startswith("Priority") for line in (record["configuration"] or {}).get("lines", ()))
    assert not (out / "fallow.lua").exists() or "head_start =" not in (out / "fallow.lua").read_text()
    for text in (shown, note):
        assert "can override fair share" in text and re.search(r"\d+ of 12 users would wait clearly longer", text)
        rows = (row for scenario in record["policy_changes"] for row in scenario["by_user"])
        loser = next(row for row in rows if row["mean_wait_s"] > 1.1 * row["baseline_mean_wait_s"] + 60)
        assert loser["name"] in text.partition("Changes of policy")[2]

    record = run_json("recommend", *given, "--allow-policy-change", "--out", out)
    assert record["scenarios"][0]["policy"] and record["best"] and record["policy_changes"] == []
    assert "This is a change of policy" in (out / "NOTE.md").read_text() and record["configuration"]


def test_a_report_sets_a_change_of_policy_apart_and_hides_whom_it_overtakes(tmp_path):
    log = scheduled(submissions(3), tmp_path / "log", files=saved(tmp_path, FAIR_SHARE))
    result = run("report", log, *options(tmp_path, FAIR_SHARE), "--anonymize", "--out", tmp_path / "r", "--format=json")
    found, page = json.loads(result.stdout)["comparison"], (tmp_path / "r").read_text().partition("<script>")[0]
    assert found["policy_changes"] and "head start" not in (found["best"] or "") and found["replays"] <= 40
    assert "can override fair share" in page and "user-" not in result.stdout + page


@pytest.mark.full
def test_the_university_keeps_its_fair_share(tmp_path):
    site = CAPTURES / "uni"
    given = [site / "jobs.txt.gz", "--cluster", site / "slurm.conf", "--slurm-version=22.05", "--budget=10m"]
    record = run_json("recommend", *given, "--out", tmp_path / "advice")
    assert "head start" in record["policy_changes"][0]["name"] and "head start" not in (record["best"] or "")
    assert not any(line.startswith("Priority") for line in (record["configuration"] or {}).get("lines", ()))
    assert "can override fair share and QOS priority" in (tmp_path / "advice/NOTE.md").read_text()
