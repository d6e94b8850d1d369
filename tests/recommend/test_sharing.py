"""The interference model, and replays in which cards are shared."""

import csv
import re
import shutil
import time
from collections import defaultdict
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import polars as pl
import pytest
from helpers.interference import left_out_error
from helpers.light_log import NODES, known, mixed, row
from helpers.sites import LIMITS, association_listing, changes, qos_listing, runner_of, runner_on, shared
from helpers.support import HOUR, T0, public, refusal, run, run_json, seeds, undocumented, write_sacct
from test_submit_module import Controller

import fallow
from fallow.config import load_settings
from fallow.recommend.evaluation.results import scenario_of
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.sharing import study_sharing
from fallow.recommend.slurm_files.writing import write_for_slurm
from fallow.replay.run import replay
from fallow.replay.sharing.needs import Needs
from fallow.sharing.interference import fit, site_interference, site_pairs
from fallow.sharing.mig import PROFILES, may_have_mig
from fallow.sharing.pairs import Pair, pairs_csv, read_pairs, shipped_pairs

c = pl.col
PLANS = {
    "shards": fallow.SharingPlan(),
    "half": fallow.SharingPlan(nodes_pct=50),
    "pooled": fallow.SharingPlan(nodes_pct=25),
    "foresight": fallow.SharingPlan(foresight=True),
    "mps": fallow.SharingPlan("mps"),
    "mig": fallow.SharingPlan("mig", 25, 3),
}
TIME_SLICED = [pair for pair in shipped_pairs() if pair.method == "time-slicing"]
SITE = "ClusterName=lab\n" + NODES
LATER = 4 * HOUR


def test_the_model_predicts_workloads_that_it_has_not_seen():
    assert len(TIME_SLICED) == 28 and 0.03 < left_out_error(TIME_SLICED) <= 0.08


@pytest.mark.parametrize(("file", "method"), [("h100/pairs_timesliced", "time-slicing"), ("h200/pairs_mps", "mps")])
def test_the_shipped_pairs_are_those_that_were_measured(file, method):
    with public(f"gpu-{file}.csv").open() as stream:
        measured = [[r["a"], r["b"], float(r["a_speed"]), float(r["b_speed"])] for r in csv.DictReader(stream)]
    assert [[p.a, p.b, p.a_speed, p.b_speed] for p in shipped_pairs() if p.method == method] == measured


def test_two_heavy_jobs_lose_by_time_slicing_and_are_never_planned_on_one_card():
    model = site_interference("time-slicing")
    assert sum(model.speeds([0.98, 0.98])) < 1 and sum(model.speeds([0.13, 0.14])) > 1.9
    busy = [n / 100 for n in range(101)]
    needs = pl.DataFrame({"known_busy": busy, "need_busy": busy}).with_columns(known_mib=1, need_mib=1)
    sharers = needs.select("known_busy", slots=fallow.SharingPlan().slots(80_000)).drop_nulls()["known_busy"]
    assert sharers.max() == 0.5
    assert min(sum(model.speeds(pair)) for pair in combinations_with_replacement(sharers, 2)) > 1.4


def test_a_sites_own_pairs_outweigh_the_shipped_ones(tmp_path, monkeypatch):
    own = [
        Pair(method="time-slicing", a="=a", b="b", a_busy_pct=pct, b_busy_pct=pct, a_speed=speed, b_speed=speed)
        for pct, speed in ((10, 0.83), (20, 0.71), (30, 0.62), (40, 0.55)) * 4
    ]
    assert fit(own).speeds([0.2, 0.2]) == pytest.approx([0.71] * 2, abs=0.01)
    (tmp_path / "pairs.csv").write_text(pairs_csv(own).replace(",", ";").replace("\n", "\r\n"), "utf-8-sig")
    assert [(p.a, p.a_speed) for p in read_pairs(tmp_path / "pairs.csv")] == [("'=a", p.a_speed) for p in own]
    shipped = site_interference("time-slicing").speeds([0.2, 0.2])[0]
    (tmp_path / "config.toml").write_text('pairs = "pairs.csv"')
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "config.toml"))
    assert site_interference("time-slicing", site_pairs(load_settings())).speeds([0.2, 0.2])[0] < 0.82 < 0.9 < shipped
    (tmp_path / "pairs.csv").write_text(pairs_csv(own).replace("0.71", "fast"))
    with pytest.raises(fallow.InputError, match=r"pairs.csv, line 3: .*a_speed"):
        site_pairs(load_settings())


def test_mig_has_the_makers_profiles():
    assert {p.name(40_960): p.per_gpu for p in PROFILES} == {"1g.5gb": 7, "1g.10gb": 4, "2g.10gb": 3, "3g.20gb": 2}
    assert [p.name(81_559) for p in PROFILES] == ["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb"]
    assert [may_have_mig(name) for name in ("a100_80gb", "nvidia_h200", "v100", "rtxa1000")] == [
        True,
        True,
        False,
        False,
    ]


def stretches(jobs):
    """For each card and each stretch between events: its length, and the rows that were on the card."""
    for (_,), here in jobs.filter(c("slots") > 0).group_by("gpu"):
        rows = here.with_columns(left=c("tried_at_s") + c("tried_s")).to_dicts()
        for begin, end in pairwise(sorted({job[edge] for job in rows for edge in ("tried_at_s", "left")})):
            yield end - begin, [job for job in rows if job["tried_at_s"] <= begin < job["left"]]


@pytest.mark.parametrize("seed", seeds(2, 25))
@pytest.mark.parametrize("name", PLANS)
def test_shares_never_exceed_a_card_and_work_is_conserved(name, seed, tmp_path):
    plan, runner = PLANS[name], runner_of(tmp_path, mixed(seed, 300, load=1.5, surprises=0.05), pooled=name == "pooled")
    jobs, work_s = shared(runner, plan).jobs, defaultdict(float)
    assert (jobs["slots"] > 0).sum() > 20 and jobs["start_s"].ge(jobs["arrival_s"]).all()
    for length_s, rows in stretches(jobs):
        assert sum(job["slots"] for job in rows) <= plan.slots_per_gpu
        one_user = len({job["user"] for job in rows}) == 1
        speeds = (runner.today.interference["mps" if plan.method == "mps" else "time-slicing"]).speeds
        for job, speed in zip(rows, speeds([job["need_busy"] for job in rows]), strict=True):
            unchecked = plan.method == "mps" and not one_user
            work_s[job["job"]] += length_s * (float("nan") if unchecked else job["pace"] if plan.profile else speed)
    sharers = jobs.filter(c("slots") > 0).with_columns(again=c("job").replace_strict(work_s, return_dtype=pl.Float64))
    assert sharers.select((c("again") - c("done_s")).abs().drop_nans().max()).item() < 1e-3
    finished, rerun = sharers.filter(~c("is_rerun"), c("run_s") < c("limit_s")), sharers.filter("is_rerun")
    assert finished.select((c("done_s") - c("run_s")).is_between(-1e-3, 1).all()).item()
    assert sharers.select((c("tried_s") <= c("limit_s")).all()).item()
    assert rerun.select((c("outgrew") | (c("tried_s") == c("limit_s"))).all()).item()
    whole = jobs.filter((c("slots") == 0) | c("is_rerun"))
    assert whole.select((c("end_s") - c("start_s") == c("run_s")).all()).item()

    edges = [
        (at, sign * gpus)
        for *span, gpus in whole["start_s", "end_s", "gpus"].rows()
        for at, sign in zip(span, (1, -1), strict=True)
    ]
    for (_,), here in sharers.group_by("gpu"):
        until = 0
        for begin, length in sorted(here["tried_at_s", "tried_s"].rows()):
            if begin + length > until:
                edges += [(max(begin, until), 1), (until := begin + length, -1)]
    assert pl.Series([step for _, step in sorted(edges)]).cum_sum().max() in (14, 15, 16)


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_with_nobody_sharing_the_schedule_is_the_plain_one(seed, tmp_path, monkeypatch):
    runner = runner_of(tmp_path, mixed(seed, 300, load=1.2))
    plain = replay(runner.today).jobs
    assert plain["wait_s"].mean() > 600
    monkeypatch.setattr(Needs, "table", lambda needs, *_, whole=Needs.table: whole(needs).clear())
    assert shared(runner).jobs["start_s"].equals(plain["start_s"])


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_who_shares_does_not_depend_on_what_was_not_yet_known(seed, tmp_path):
    rows = mixed(seed, 200)
    changed = rows[:100] + [r | {"AdminComment": row(0, "heavy")["AdminComment"]} for r in rows[100:]]
    before, after = (shared(runner_of(tmp_path, log)).jobs for log in (rows, changed))
    first_end = before.select((c("submit_s") + c("run_s")).slice(100).min()).item()
    early = before["submit_s"] < first_end
    assert before["slots"].filter(early).equals(after["slots"].filter(early)) and early.sum() > 100
    assert after["slots"][-20:].sum() < before["slots"][-20:].sum() / 2


def test_a_job_that_outgrows_its_share_risks_its_neighbours_and_is_rerun_whole(tmp_path):
    burst = [row(1, "tiny", LATER), row(2, "tiny", LATER + 1, use=(10, 30_000)), row(3, "tiny", LATER + 3000)]
    jobs = shared(runner_of(tmp_path, known() + burst)).jobs.tail(3)
    assert jobs["slots", "outgrew", "is_rerun", "at_risk"].rows() == [
        (1, False, False, True),
        (1, True, True, False),
        (1, False, False, False),
    ]
    assert jobs["wait_s"].max() < 120 and jobs["end_s"][1] > T0 + LATER + 1.5 * HOUR


@pytest.mark.parametrize(
    ("states", "slots"),
    [("CC", 1), ("FF", 0), ("FC", 0), ("CCF", 0), ("CCT", 0), ("CFC", 1), ("CCS", 1), ("CCB", 0)],
)
def test_only_sound_runs_prove_a_series_light(states, slots, tmp_path):
    """Completed, Failed, Timed out; and on a shard of a card that had time to Spare, or was Busy."""
    shard = {"AllocTRES": "cpu=1,gres/shard=1,mem=1024M,node=1"}
    ways = {"C": {}, "F": {"State": "FAILED"}, "T": {"State": "TIMEOUT"}, "S": shard, "B": shard | {"use": (99, 900)}}
    rows = [row(n, "tiny", n * HOUR, 900, **ways[state]) for n, state in enumerate(states + "C")]
    runner = runner_of(tmp_path, rows)
    assert shared(runner).jobs["slots"][-1] == slots


def test_a_slowed_job_can_reach_its_limit(tmp_path):
    burst = [row(n, "small", LATER, HOUR - 60, TimelimitRaw=limit) for n, limit in enumerate((60, 90, 90, 90))]
    jobs = shared(runner_of(tmp_path, known() + burst)).jobs.tail(4)
    assert jobs["is_rerun"].to_list() == [True, False, False, False] and jobs["gpu"].n_unique() == 1


@pytest.mark.parametrize(("asked", "at_once"), [({}, 100), ({"cpus": 4}, 32), ({"mem": 50_000}, 20)])
def test_cpus_and_host_memory_limit_how_many_share(asked, at_once, tmp_path):
    jobs = shared(runner_of(tmp_path, known() + [row(n, "tiny", LATER, **asked) for n in range(100)])).jobs.tail(100)
    assert (jobs["wait_s"] < 600).sum() == at_once


def sharing_controller(lua, folder, runner):
    if not shutil.which(lua):
        pytest.skip(f"needs Lua: apt-get install {lua}")
    controller = Controller(folder, lua)
    module = write_for_slurm(None, fallow.SharingPlan(), runner).sharing_module
    (folder / "fallow.lua").write_text(
        module.replace('share = "log"', 'share = "all"').replace("/etc/slurm", str(folder))
    )
    controller.partitions = {name: {"nodes": "a[1-4]", "max_time": 600} for name in runner.today.site.partitions}
    controller.jobs = runner.scope.jobs
    controller.refresh()
    return controller


DEFAULTS = """DefCpuPerGPU=4
DefMemPerGPU=8000
PartitionName=own Nodes=a[1-4] JobDefaults=DefCpuPerGPU=6,DefMemPerGPU=9000
PartitionName=per_cpu Nodes=a[1-4] DefMemPerCPU=100
PartitionName=strict Nodes=a[1-4] QOS=gpus
"""


@pytest.mark.parametrize("lua", ["lua5.1", "lua5.4"])
def test_a_job_with_shards_asks_for_what_its_gpu_would_have_brought(lua, tmp_path):
    listings = qos_listing(gpus={"MinTRES": "gres/gpu=1"}, billed={"MinTRES": "billing=9"}), association_listing()
    runner = runner_on(write_sacct(tmp_path / "known", known()), tmp_path, SITE + LIMITS + DEFAULTS, *listings)
    controller = sharing_controller(lua, tmp_path, runner)

    def got(partition="a100", **job):
        fields = controller.changes(user_name="u1", name="tiny", partition=partition, **job)
        return fields and (fields.pop("tres_per_node"), fields.get("pn_min_cpus"), fields.get("min_mem_per_node"))

    shard = "gres/shard:1"
    assert [got(), got("own"), got(num_tasks=8, min_cpus=8, max_nodes=1)] == [
        (shard, 4, 8000),
        (shard, 6, 9000),
        (shard, 8, 8000),
    ]
    assert got(cpus_per_task=2, min_mem_per_cpu=50) == (shard, None, None)
    assert got("per_cpu", min_mem_per_node=50) == (shard, 4, None) and got(qos="Normal")
    assert got(script="#!/bin/sh\n#SBATCH --gres=gpu:1\nsrun hostname\ntrain --gpus 1")
    whole = (
        {"qos": "gpus"},
        {"default_qos": "billed"},
        {"qos": "new"},
        {"qos": "normal,gpus"},
        {"threads_per_core": 1},
        {"num_tasks": 1},
        {"num_tasks": 8, "min_cpus": 8},
        {"max_nodes": 4},
        {"script": "#!/bin/sh\n#SBATCH -t5 -O\ntrain"},
        {"script": "#!/bin/sh\nsrun -n1 \\\n --gres=gpu:1 train"},
        {"script": "#!/bin/sh\ntorchrun --nproc_per_node=$SLURM_GPUS_ON_NODE train"},
    )
    assert not any([got("per_cpu"), got("strict"), got("a100,own"), *(got(**job) for job in whole)])
    controller.partitions["a100"]["qos"] = "gpus"
    controller.partitions["own"]["nodes"] = "a[1-3]"
    assert not got() and not got("own") and "left a job" not in controller.log


def test_the_replay_shares_no_job_that_the_module_must_leave_whole(tmp_path):
    burst = [row(n, "tiny", LATER, QOS=qos) for n, qos in enumerate(("normal", "gpus"))]
    log = write_sacct(tmp_path / "log", [job | {"QOS": "normal"} for job in known()] + burst)
    listing = qos_listing(gpus={"MinTRES": "gres/gpu:a100=1"})
    slots = [
        shared(runner_on(log, tmp_path, conf, listing, *more)).jobs["slots"][-2:].to_list()
        for conf, *more in ([SITE], [SITE + LIMITS, association_listing()], [SITE + LIMITS])
    ]
    # Without the associations, a job that names no QOS might get the one with the minimum.
    assert slots == [[1, 1], [1, 0], [0, 0]]


@pytest.mark.parametrize("lua", ["lua5.1", "lua5.4"])
def test_the_submit_rule_gives_the_shards_that_the_replay_did(lua, tmp_path):
    runner = runner_on(write_sacct(tmp_path / "mixed", mixed(3, 200, surprises=0.1)), tmp_path, SITE, refresh_s=60)
    controller, seen = sharing_controller(lua, tmp_path, runner), set()
    for job in (
        shared(runner)
        .jobs.join(controller.jobs["job_id", "name"], "job_id")
        .filter(c("gpus") == 1)
        .gather_every(6)
        .to_dicts()
    ):
        controller.refresh(job["submit_s"] // 60 * 60)
        asked = {"user_name": job["user"], "name": job["name"], "partition": "a100", "tres_per_task": "cpu=2"}
        expected = {"tres_per_node": f"gres/shard:{job['slots']}"} if job["slots"] else {}
        assert controller.changes(**asked) == expected
        seen.add(job["slots"])
    assert seen == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    (folder / "nodes.conf").write_text(SITE)
    return (
        write_sacct(folder / "log", mixed(1, 600, at=int(time.time()) - T0 - 300 * HOUR)),
        "--cluster",
        folder / "nodes.conf",
    )


def test_recommend_ranks_sharing_and_writes_its_configuration(measured, tmp_path):
    result = run_json("recommend", *measured, "--slurm-version=24.11", "--out", tmp_path / "advice")
    by_name, sharing = {s["name"]: s for s in result["scenarios"]}, result["sharing"]
    shards = by_name[sharing["shards"]]
    assert (sharing["recommended"], sharing["use"], sharing["measured_pct"]) == (True, "measured", 100)
    assert (shards["kind"], shards["basis"]) == ("sharing", "simulated") and not undocumented(result)
    assert sharing["ceiling"]["sharing"]["outgrown_jobs"] == 0 < shards["sharing"]["outgrown_jobs"]
    assert shards["mean_wait_change_pct"] < -50 and shards["headroom"]["load_pct"] > 10
    assert 0 < shards["sharing"]["mean_slowdown_pct"] < 25 and shards["sharing"]["freed_gpu_hours"] > 0
    others = [s for s in result["scenarios"] if s["sharing"] and s["change"]["sharing"]["method"] != "shards"]
    assert {(s["change"]["sharing"]["method"], s["basis"]) for s in others} == {("mps", "assumed"), ("mig", "assumed")}
    files = {path.name: path.read_text() for path in (tmp_path / "advice").glob("*.*")}
    assert re.search(r"NodeName=a\S+ Name=shard Count=32\n", files["shards-gres.conf"])
    assert (
        "add ,shard:a100:32 to the end of Gres=" in files["shards-slurm.conf"]
        and 'share = "log"' in files["fallow.lua"]
    )
    assert "limit neither memory nor compute" in files["SHARING.md"] and "\n9\tu0\ttiny\t" in files["fallow-table.tsv"]


def test_shards_are_not_written_beside_a_change_with_which_they_do_harm(tmp_path, monkeypatch):
    def harming_together(runner, name, trials, before):
        found = scenario_of(runner, name, trials, before)
        return replace(found, refused="tail") if len(found.change.parts) > 1 else found

    runner = runner_of(tmp_path, mixed(1, 600))
    runner.first_replay(runner.baseline.split)
    runner.run("", Trial().repeated(6))
    monkeypatch.setattr("fallow.recommend.search.sharing.scenario_of", harming_together)
    for winner in (None, changes(packing=True)):
        assert study_sharing(runner, winner, [], repeats=6, others=1, steering=1)[0].recommended == (not winner)


def test_without_measurements_the_gain_is_a_range_marked_as_assumed(measured, tmp_path):
    rows = [{field: value for field, value in job.items() if field != "AdminComment"} for job in mixed(1, 600)]
    page = tmp_path / "report.html"
    result = run_json("report", write_sacct(tmp_path / "log", rows), *measured[1:], "--out", page, "--anonymize")
    comparison = result["comparison"]
    assert [s["change"]["sharing"]["light_pct"] for s in comparison["sharing"]["profiles"]] == [20, 35, 50]
    assert {s["basis"] for s in comparison["scenarios"] if s["kind"] == "sharing"} == {"assumed"}
    assert "it is assumed that 20% to 50%" in page.read_text() and not undocumented(result)
    assert "'u0'" not in str(result)


def test_shards_are_not_offered_to_a_slurm_with_the_known_faults(measured, tmp_path):
    result = run_json("report", *measured, "--slurm-version=23.11.6", "--out", tmp_path / "report.html")
    assert result["comparison"]["sharing"] is None and any("need Slurm 23.11.7" in note for note in result["notes"])


def test_simulate_shares_only_in_the_slurm_model(measured, tmp_path):
    plain, sliced = (run_json("simulate", *measured, "--policy=slurm", *more) for more in ((), ["--share=shards"]))
    assert plain["sharing"] is None and sliced["mean_wait_s"] < plain["mean_wait_s"] / 2 and not undocumented(sliced)
    assert sliced["used_pct"] < plain["used_pct"]
    assert re.search(r"freed +−[\d,]+\n", run("simulate", *measured, "--policy=slurm", "--share=mig7").stdout)
    assert "no effect without --share" in refusal("simulate", *measured, "--share-nodes-pct=50")
    assert "Add --policy slurm" in refusal("simulate", *measured, "--share=shards")
    assert "--share takes shards, mps" in refusal("simulate", *measured, "--policy=slurm", "--share=all")
