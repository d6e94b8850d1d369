"""MPI summaries in a store, as `fallow job` and `fallow report` show them."""

import json
import os
import shutil
from contextlib import closing
from datetime import UTC, datetime

import pytest
from standin.stores import fill, gpu, recording
from support import CAPTURES, HOUR, T0, run, run_json, sacct_row, write_sacct

from fallow import ReclaimOptions
from fallow.model.mpi import MpiSummary
from fallow.mpi.guests import Guests
from fallow.store.mpi import add_summary

MARKUP = "MPI_Recv at <b>\x1b[2Jmine.c:7"


def add(store, job, at_s, core_hours=10.0, wait_pct=30.0):
    start = datetime.fromtimestamp(T0 + at_s, UTC)
    shares = {"wait_pct": wait_pct, "transfer_pct": 1.0, "reclaimable_pct": wait_pct / 2}
    rest = {"ranks": 8, "nodes": 1, "run_s": 600.0, "complete": True, "imbalance": "moving", "guest_core_hours": None}
    named = {"format_version": 1, "job_id": str(job), "start": start, "worst_site": MARKUP}
    add_summary(store, MpiSummary(core_hours=core_hours, **named, **shares, **rest))


@pytest.fixture
def store(tmp_path):
    rows = [sacct_row(1), sacct_row(2, User="u2"), sacct_row(3), sacct_row(1, submit=100 * HOUR)]
    run("import", write_sacct(tmp_path / "sacct.txt", rows), "--store", tmp_path / "store")
    add(tmp_path / "store", 1, 60)
    add(tmp_path / "store", 2, 60, core_hours=30.0, wait_pct=10.0)
    return tmp_path / "store"


def test_a_summary_belongs_to_the_run_in_whose_time_it_started(store):
    assert run_json("job", 1, store)["mpi"] is None
    assert run_json("job", 3, store)["mpi"] is None
    assert run_json("job", 1, store, "--run", 1)["mpi"]["wait_pct"] == 30


def test_the_header_of_an_mpi_job_asks_for_its_ranks(store, tmp_path):
    run("import", write_sacct(tmp_path / "log", [sacct_row(4, AllocTRES="cpu=16,node=1")]), "--store", store)
    add(store, 4, 60)
    header = {directive["option"]: directive["value"] for directive in run_json("job", 4, store)["header"]}
    assert (header["ntasks"], header["cpus-per-task"]) == ("8", "2")


def test_an_mpi_job_that_only_a_monitor_has_seen_gets_a_header(store):
    fill(store, recording(9, 0, 360, [gpu(45, 50)]))
    add(store, 9, 60)
    assert "--ntasks=8" in run_json("job", 9, store)["sbatch"]


def test_the_report_weighs_launches_by_their_core_time_and_follows_its_filter(store):
    found = run_json("report", store)["mpi"]
    assert (found["jobs"], found["core_hours"], found["wait_pct"], found["reclaimable_core_hours"]) == (2, 40, 15, 3)
    assert run_json("report", store, "--user", "u2")["mpi"]["wait_pct"] == 10
    anonymous = json.dumps(run_json("report", store, "--anonymize")["mpi"])
    assert "mine.c" not in anonymous
    assert {launch["job_id"] for launch in json.loads(anonymous)["launches"]} == {None}
    assert '"u2"' not in anonymous


def test_a_summarys_text_stays_text(store, tmp_path):
    printed = run("job", 2, store, "--out", "job.html").stdout + run("report", store, "--out", "report.html").stdout
    assert "\x1b" not in printed
    assert "How long do MPI ranks wait?" in printed
    assert "MPI_Recv at &lt;b&gt;" in (tmp_path / "job.html").read_text()
    assert '<section id="mpi">' in (tmp_path / "report.html").read_text()


def test_damaged_summaries_are_named_and_left_out(store):
    good = next((store / "mpi").glob("2-*")).read_text()
    (store / "mpi/2-cut.json").write_text(good[:40])
    (store / "mpi/2-much.json").write_text(good.replace('"wait_pct":10.0', '"wait_pct":900'))
    (store / "mpi/2-new.json").write_text(good.replace('"format_version":1', '"format_version":2'))
    os.mkfifo(store / "mpi/2-pipe.json")
    found = run_json("job", 2, store)
    assert len(found["mpi"]["launches"]) == 1
    assert "2-cut.json" in found["warnings"][-1]


def test_format_1_opens(store, tmp_path):
    kept = CAPTURES / "format-1/mpi"
    profile = run_json("mpi", "show", kept / "record")
    assert (profile["calls"], profile["reclaimed"]["sleeps"], profile["complete"]) == (86, 76, True)
    assert profile["wait_pct"] == pytest.approx(37.47, abs=0.01)
    shutil.copy(kept / "3-0123456789ab.json", store / "mpi")
    assert run_json("job", 3, store)["mpi"]["launches"][0]["wait_pct"] == 30
    shutil.copytree(kept / "results", tmp_path / "tasks.reclaim/results")
    (tmp_path / "tasks").write_text("true\nexit 3\nnew")
    with closing(Guests(ReclaimOptions(tasks=tmp_path / "tasks"))) as guests:
        assert [guests.result_of(task).outcome for task in guests.tasks] == ["done", "failed", "not_started"]
