"""The plan of `recommend` and of the report."""

import random

import pytest
from helpers.busy_log import scheduled
from helpers.sites import PLAIN, association_listing, options, qos_listing, runner_on
from helpers.support import HOUR, jobstats, run, run_json, sacct_row, undocumented

import fallow
from fallow.recommend.evaluation.headroom import measure_headroom
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.load import Load


def wasteful(path, *, measured):
    """One job in five never uses its GPUs, and runs longest."""
    chance, rows, submit = random.Random(1), [], 0
    for nth in range(1, 701):
        is_idle, submit = chance.random() < 0.2, submit + round(chance.expovariate(1 / 1500))
        run_s = round(chance.uniform(0.5, 1.5) * (6 if is_idle else 1) * HOUR)
        rows.append(sacct_row(nth, submit, 0, run_s, 4, User=f"user-{nth % 12}"))
        rows[-1] |= {"AdminComment": jobstats([0 if is_idle else 90] * 4, 60_000)} if measured else {}
    return scheduled(rows, path)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wasteful")
    listings = qos_listing().replace("PreemptMode", "Preempt"), association_listing()
    return wasteful(folder / "log", measured=True), *options(folder, PLAIN, *listings)


@pytest.fixture(scope="module")
def advice(site, tmp_path_factory):
    out = tmp_path_factory.mktemp("advice")
    return run_json("recommend", *site, "--out", out), out


def test_the_plan_leads_with_the_hours_and_replays_its_steps_together(advice):
    found, _ = advice
    plan, (first, *_) = found["plan"], found["plan"]["steps"]
    assert undocumented(found) == set() and len(plan["steps"]) <= 3
    assert first["change"]["cancel_idle_s"] == HOUR and first["is_decision"] and "never_used" in first["addresses"]
    # Ending them frees half of all hours, so up to twice the work fits.
    assert 50 < first["added_work_pct"] <= 100
    last, gain = plan["steps"][-1]["together"], plan["gain"]
    assert all(step["name"] in last["name"] for step in plan["steps"])
    assert gain["more_work_pct"] == last["headroom"]["more_work_pct"]
    assert gain["more_work_range_pct"][0] <= gain["cautious_pct"] < gain["more_work_pct"]
    assert 0 < gain["amount"] < 24 and gain["money_a_year"] == pytest.approx(gain["amount"] * 8766)


def test_the_sites_decisions_are_written_only_on_request(advice, site, tmp_path):
    step = advice[0]["plan"]["steps"][0]["folder"]
    assert sorted(file.name for file in (advice[1] / step).iterdir()) == ["NOTE.md", "scenario.json"]
    assert "--allow-policy-change" in (advice[1] / step / "NOTE.md").read_text()
    text = run("recommend", *site, "--out", tmp_path, "--allow-policy-change").stdout
    assert (tmp_path / step / "fallow-settings.toml").exists() and "The site's decision" in " ".join(text.split())


def test_every_scenario_has_its_figures_and_its_folder(advice):
    found, out = advice
    scenarios = [scenario for scenario in found["scenarios"] if scenario["change"]]
    assert len({scenario["folder"] for scenario in scenarios}) == len(scenarios) > 3
    for scenario in scenarios:
        assert scenario["headroom"] and scenario["freed_gpu_hours"] is not None and scenario["by_user"]
        is_written = (out / scenario["folder"] / "undo.txt").exists()
        assert is_written == (
            scenario["refused"] in (None, "record") and not (scenario["policy"] or scenario["change"]["user_cap"])
        ), scenario["name"]


def test_sacct_alone_gets_only_the_steps_that_it_supports(tmp_path):
    log = wasteful(tmp_path / "log", measured=False)
    plan = fallow.study_cluster(log, cluster=fallow.ClusterOptions(nodes=6, gpus_per_node=4)).plan
    assert plan.options and not any(option.change.cancel_idle_s or option.change.sharing for option in plan.options)
    text = run("report", log, "--nodes", 6, "--gpus-per-node", 4, "--out", tmp_path / "r.html").stdout
    assert "No GPU was measured" in " ".join(text.split())


@pytest.mark.parametrize("load_pct", [-20, 15])
def test_headroom_finds_a_known_load(load_pct, site, tmp_path):
    runner = runner_on(site[0], tmp_path, PLAIN)
    runner.first_replay(runner.today.origin_s)
    runner.run("", Trial().repeated(3))
    change = ChangeSet(Load(load_pct))
    room = measure_headroom(runner, runner.mean(Trial().repeated(3)), [change], 3)[change]
    assert room.load_pct == pytest.approx(100 / (1 + load_pct / 100) - 100, abs=1.5) and not room.at_least
    assert room.more_work_pct == pytest.approx(0, abs=1.5)
