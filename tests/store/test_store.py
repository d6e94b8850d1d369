"""Importing into a store and querying it."""

import itertools
import random
from datetime import UTC, datetime

import polars as pl
import pytest
from helpers.support import CAPTURES, FULL, HOUR, T0, public, refusal, run, run_json, sacct_row, seeds, write_sacct

from fallow.api.inputs import read_history
from fallow.formats.cluster.description import read_cluster
from fallow.formats.collection import JOBS, NODES, Manifest, write_collection
from fallow.ingest.inputs import Inputs
from fallow.model.jobs.coverage import settle_coverage, union
from fallow.model.jobs.history import History

LAB = CAPTURES / "slurm-24.11"
RUNNING = {"State": "RUNNING", "End": "Unknown"}
PENDING = {"State": "PENDING", "Start": "Unknown", "End": "Unknown", "ElapsedRaw": 0}


def add(tmp_path, rows):
    return run_json("import", write_sacct(tmp_path / "log", rows), "--store", tmp_path / "store")


def contents(store):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in store.rglob("*") if path.is_file()}


def test_a_store_gives_back_what_went_in_and_a_repeat_changes_nothing(tmp_path):
    sources = LAB / "sacct-P-ALL.txt", LAB / "sacctmgr-event.txt"
    assert run_json("import", *sources, "--store", tmp_path)["new"] == 34
    before = contents(tmp_path)
    again = run_json("import", *sources, "--store", tmp_path)
    assert (again["new"], again["updated"], again["total"]) == (0, 0, 34)
    assert contents(tmp_path) == before
    assert run_json("jobs", tmp_path) == run_json("jobs", sources[0])
    assert run_json("sql", "SELECT node, state FROM outages", "--store", tmp_path) == [{"node": "c1", "state": "DOWN"}]


def test_the_same_runs_in_other_formats_are_not_added_and_lose_nothing(tmp_path):
    for form in ("sacct-fixed.txt", "sacct.json", "sacct-P-X-nodup.txt", "sacct-epoch-us.txt", "sacct-fixed.txt"):
        assert run_json("import", LAB / form, "--store", tmp_path)["total"] == 34
    facts = [
        [(job["job_id"], job["name"], job["gpus"]) for job in run_json("jobs", s)]
        for s in (tmp_path, LAB / "sacct.json")
    ]
    assert facts[0] == facts[1]


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_overlapping_snapshots_in_any_order_give_each_run_once_and_finished(seed, tmp_path):
    rng = random.Random(seed)
    day = 24 * HOUR
    jobs = [(number % 40, number * day, rng.randrange(9 * day), rng.randrange(1, 9 * day)) for number in range(60)]

    def snapshot(since, until):
        for number, submit, wait, length in jobs:
            if submit <= until and submit + wait + length >= since:
                live = PENDING if until < submit + wait else RUNNING | {"ElapsedRaw": until - submit - wait}
                yield sacct_row(number, submit, wait, length, **(live if until < submit + wait + length else {}))

    windows = [(since * day, (since + 20) * day) for since in range(0, 60, 10)] + [(55 * day, 99 * day)]
    for window in rng.sample(windows, len(windows)):
        add(tmp_path, list(snapshot(*window)))
    assert run_json("jobs", tmp_path / "store") == run_json(
        "jobs", write_sacct(tmp_path / "all", list(snapshot(0, 99 * day)))
    )


def test_a_running_job_is_replaced_by_its_finished_record(tmp_path):
    add(tmp_path, [sacct_row(1, run=50, **RUNNING)])
    result = add(tmp_path, [sacct_row(1, run=90, State="FAILED")])
    assert (result["new"], result["updated"], result["total"]) == (0, 1, 1)
    assert [(job["state"], job["run_s"]) for job in run_json("jobs", tmp_path / "store")] == [("FAILED", 90)]


def test_pieces_of_a_run_are_joined_and_reruns_are_not(tmp_path):
    add(tmp_path, [sacct_row(1, wait=10, run=90, **RUNNING), sacct_row(2, run=50, State="FAILED")])
    add(tmp_path, [sacct_row(1, wait=100, run=40), sacct_row(2, wait=500, run=70)])
    found = [(job["state"], job["wait_s"], job["run_s"]) for job in run_json("jobs", tmp_path / "store")]
    assert found == [("COMPLETED", 10, 130), ("FAILED", 0, 50), ("COMPLETED", 500, 70)]


def test_a_waiting_array_gives_way_to_its_tasks(tmp_path):
    add(tmp_path, [sacct_row("7_[1-3]", **PENDING)])
    assert add(tmp_path, [sacct_row("7_[1-3%2]", **PENDING)])["total"] == 1
    add(tmp_path, [sacct_row("7_1"), sacct_row("7_[2-3]", **PENDING)])
    assert {job["job_id"]: job["pending_tasks"] for job in run_json("jobs", tmp_path / "store")} == {
        "7_1": None,
        "7_[2-3]": 2,
    }
    add(tmp_path, [sacct_row("7_2"), sacct_row("7_3")])
    assert [job["job_id"] for job in run_json("jobs", tmp_path / "store")] == ["7_1", "7_2", "7_3"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[:: 1 if FULL else 5])
@pytest.mark.parametrize("job_id", ["7", ""])
def test_an_exports_rerun_is_another_run_whatever_the_order_of_files(job_id, order, tmp_path):
    first, second = f"PREEMPTED,{T0 + 5},{T0 + 50}", f"COMPLETED,{T0 + 200},{T0 + 300}"
    files = [["PENDING,,"], [first, f"RUNNING,{T0 + 200},"], [first], [second]]
    for nth in order:
        rows = "".join(f"{job_id},u,{T0},{row}\n" for row in files[nth])
        (tmp_path / "log").write_text(f"job_id,user,submit_time,state,start_time,end_time\n{rows}")
        run("import", tmp_path / "log", "--store", tmp_path / "store")
    assert [job["state"] for job in run_json("jobs", tmp_path / "store")] == ["PREEMPTED", "COMPLETED"]


def test_the_same_runs_in_the_wrong_zone_are_refused(tmp_path):
    run("import", LAB / "sacct-epoch-us.txt", "--store", tmp_path)
    assert "--timezone" in refusal("import", LAB / "sacct-P.txt", "--timezone", "Asia/Kolkata", "--store", tmp_path)
    assert len(run_json("jobs", tmp_path)) == 34
    assert "stand twice" in run("jobs", tmp_path, LAB / "sacct-P.txt", "--timezone", "Europe/Oslo").stderr


def collection(path, day, gpus):
    moment = datetime.fromtimestamp(T0 + day * 24 * HOUR, UTC)
    files = {JOBS: write_sacct(path, [sacct_row(1)]).read_bytes(), NODES: b"NodeName=g1 CPUs=8 Gres=gpu:%d" % gpus}
    with path.open("wb") as stream:
        write_collection(stream, Manifest(moment, datetime.fromtimestamp(T0, UTC), moment, ()), files)
    return path


def test_the_newest_collection_describes_the_cluster_and_the_period_is_kept(tmp_path):
    new, old = collection(tmp_path / "new", 2, gpus=8), collection(tmp_path / "old", 1, gpus=4)
    for source in (new, old):
        run("import", source, "--store", tmp_path / "store")
    for sources in ([tmp_path / "store"], [new, old]):
        result = run_json("simulate", *sources)
        assert (result["capacity"], result["used_pct"]) == (8, pytest.approx(100 / 8 / 48))
    assert len(list(tmp_path.glob("store/slurm/*/scontrol-nodes.txt"))) == 2


def test_columns_from_a_newer_release_are_never_dropped(tmp_path):
    add(tmp_path, [sacct_row(1)])
    month = tmp_path / "store/jobs/2026-01.parquet"
    pl.read_parquet(month.read_bytes()).with_columns(nice=5).drop("qos").write_parquet(month)
    assert len(run_json("jobs", tmp_path / "store")) == 1
    assert "newer Fallow (nice)" in refusal("import", tmp_path / "log", "--store", tmp_path / "store")


@pytest.mark.parametrize("name", ["store", "collection.zip"])
def test_format_version_1_opens_whole(name):
    history = read_history(Inputs.of(CAPTURES / "format-1" / name))
    assert history.jobs.sort("job_id", "submit").equals(
        read_history(Inputs.of(LAB / "sacct-P.txt")).jobs.sort("job_id", "submit")
    )
    assert history.cluster.nodes == read_cluster(LAB / "scontrol-nodes.txt").nodes
    assert (history.outages.height, history.covers) == (1, ((1_798_197_900, 1_798_198_061),))
    assert [notice.text for notice in history.notices if notice.level == "warning"] == ["An example of a warning."]
    assert "PriorityType" in history.snapshots["20261225T112741Z"]["scontrol-config.txt"]


def test_a_store_of_some_users_jobs_says_so_until_all_are_imported(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1), sacct_row(2, User="u2")])
    for chosen, warned in ((["--user", "u1"], True), (["--user", "u1,u2"], False)):
        run_json("import", log, "--store", tmp_path / "store", *chosen)
        assert any("counts as idle" in text for text in run_json("simulate", tmp_path / "store")["warnings"]) == warned


def test_only_estimated_edges_close_a_gap_of_hours():
    days = [(0, 24 * HOUR), (24 * HOUR + 5, 48 * HOUR), (71 * HOUR, 96 * HOUR)]
    assert union(days, estimated=False) == ((0, 48 * HOUR), days[2])
    assert union(days, estimated=True) == ((0, 96 * HOUR),)
    jobs = History().jobs
    assert settle_coverage(jobs, tuple(days), ((110 * HOUR, 120 * HOUR),)) == ((0, 48 * HOUR), (71 * HOUR, 120 * HOUR))


def test_a_record_without_a_submit_time_matches_by_its_start(tmp_path):
    add(tmp_path, [{"JobID": 1, "Start": T0 + 5, "End": T0 + 5 + HOUR}])
    assert add(tmp_path, [sacct_row(1, wait=5)])["total"] == 1
    assert run_json("jobs", tmp_path / "store")[0]["wait_s"] == 5


@pytest.mark.parametrize(("name", "count"), [("nrel_eagle_sample.csv", 1000), ("alex_gpu_util_sample.csv", 303)])
def test_overlapping_parts_of_an_export_whose_rows_share_ids(name, count, tmp_path):
    header, *rows = public(f"logs/{name}").read_text().splitlines(keepends=True)
    for part in (rows[: count * 9 // 10], rows[count // 10 :], rows):
        (tmp_path / "log").write_text("".join([header, *part]))
        total = run_json("import", tmp_path / "log", "--store", tmp_path / "store")["total"]
        assert total <= count
    assert total == count


def test_the_cluster_and_warnings_travel_with_the_store(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1), sacct_row(2, Start="soon")])
    run("import", log, "--store", tmp_path / "store", "--nodes", 3, "--gpus-per-node", 4)
    result = run_json("simulate", tmp_path / "store")
    assert result["capacity"] == 12 and "Rejected 1 row" in result["warnings"][0]
    add(tmp_path, [sacct_row(1), sacct_row(2)])
    assert run_json("simulate", tmp_path / "store")["warnings"] == []


def test_sql_and_the_configured_store(tmp_path, monkeypatch):
    add(tmp_path, [sacct_row(1, gpus=2, wait=30), sacct_row(2, gpus=4, User="u2"), sacct_row(3, gpus=1, wait=10)])
    (tmp_path / "config.toml").write_text('store = "store"\n')
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "config.toml"))
    query = "SELECT user, sum(gpus) AS gpus, avg(wait_s) AS wait_s FROM jobs GROUP BY user ORDER BY user"
    assert run("sql", query, "--format", "csv").stdout == "user,gpus,wait_s\nu1,3,20.0\nu2,4,0.0\n"
    query = "SELECT cluster, CASE WHEN end > start THEN 'the end' END AS word FROM jobs WHERE user = 'u2'"
    assert run_json("sql", query) == [{"cluster": None, "word": "the end"}]
    assert len(run_json("jobs")) == 3
    assert "The tables are: jobs (job_id," in refusal("sql", "SELECT nothing FROM jobs")


def test_what_is_not_this_store_is_left_alone(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1)])
    assert "not a Fallow store" in refusal("import", log, "--store", tmp_path)
    assert list(tmp_path.iterdir()) == [log]
    add(tmp_path, [sacct_row(1)])
    (tmp_path / "store/fallow-store.json").write_text('{"format_ver')
    assert "fallow-store.json" in refusal("import", log, "--store", tmp_path / "store")
