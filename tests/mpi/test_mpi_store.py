"""MPI summaries in a store, as `fallow job` and `fallow report` show them."""

import json
import os
import shutil
from contextlib import closing
from datetime import UTC, datetime

import pytest
from helpers.other_users import DAEMON, NOBODY, OPERATORS, acting_as, needs_root, readable, shared_folder, umask
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, T0, run, run_json, sacct_row, write_sacct

from fallow import InputError, ReclaimOptions
from fallow.model.mpi import MpiSummary
from fallow.mpi.guests import Guests, result_of
from fallow.store.mpi import add_summary

MARKUP = "MPI_Recv at <b>\x1b[2Jmine.c:7"


def job_row(number, **changes):
    return sacct_row(number, **({"AllocTRES": "cpu=32,gres/gpu=1,node=1"} | changes))


def import_jobs(store, *rows):
    run("import", write_sacct(store.parent / "more.txt", rows), "--store", store)


def add(store, job, at_s, core_hours=10.0, wait_pct=30.0, **changes):
    start = datetime.fromtimestamp(T0 + at_s, UTC)
    shares = {"wait_pct": wait_pct, "transfer_pct": 1.0, "reclaimable_pct": wait_pct / 2}
    rest = {"ranks": 8, "nodes": 1, "run_s": 600.0, "complete": True, "imbalance": "moving", "guest_core_hours": None}
    named = {"format_version": 1, "job_id": str(job), "start": start, "worst_site": MARKUP}
    add_summary(store, MpiSummary(core_hours=core_hours, **(named | shares | rest | changes)))


@pytest.fixture
def store(tmp_path):
    rows = [job_row(1), job_row(2, User="u2"), job_row(3), job_row(1, submit=100 * HOUR)]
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
        assert [result_of(guests.logs, task.key).outcome for task in guests.tasks] == ["done", "failed", "not_started"]


def launches(store, job):
    """How many of the job's summaries count, and what is said of the others."""
    found = run_json("job", job, store)
    said = [text.partition(" (")[0] for text in found["warnings"] + found["notes"] if "MPI" in text]
    return len(found["mpi"]["launches"]) if found["mpi"] else 0, said


@needs_root
@pytest.mark.parametrize("folder_mode", [0o1777, 0o3773])
def test_users_who_are_let_in_store_their_own_summaries_and_nobody_elses(folder_mode):
    with shared_folder() as folder:
        store = folder / "store"
        import_jobs(store, job_row(1, User="nobody"), job_row(2, User="daemon"))
        assert launches(store, 1) == (0, [])
        with acting_as(NOBODY), pytest.raises(InputError, match="A store is closed"):
            add(store, 1, 60)
        store.chmod(0o751)
        (store / "fallow-store.json").chmod(0o644)
        (store / "mpi").mkdir()
        os.chown(store / "mpi", 0, OPERATORS)
        (store / "mpi").chmod(folder_mode)
        with acting_as(NOBODY), umask(0o077):
            add(store, 1, 60)
            add(store, 2, 60)
        assert launches(store, 1) == (1, [])
        count, (said,) = launches(store, 2)
        assert count == 0 and said.startswith("Ignored 1 MPI summary: the file's owner is not the job's user.")
        assert run_json("report", store)["mpi"]["jobs"] == 1
        files = set(store.glob("mpi/*"))
        assert readable(files, DAEMON, OPERATORS) == files
        assert readable(files, DAEMON) == (files if folder_mode == 0o1777 else set())
        assert readable(store.glob("jobs/*"), NOBODY) == set()


@needs_root
def test_a_copy_of_a_store_needs_its_owners_where_the_users_are_known(store):
    import_jobs(store, job_row(4, User="nobody"), job_row(5, User=NOBODY.pw_uid))
    for job in (4, 5):
        add(store, job, 60)
        count, (said,) = launches(store, job)
        assert count == 0 and "cp -a" in said
        os.chown(next(store.glob(f"mpi/{job}-*")), NOBODY.pw_uid, -1)
        assert launches(store, job) == (1, [])


@needs_root
def test_the_real_user_is_checked_in_an_anonymised_report_and_for_a_job_that_only_a_monitor_has_seen(store):
    import_jobs(store, job_row(4, User="daemon"), job_row(5, User="daemon"))
    fill(store, recording(9, 0, 360, [gpu(45, 50)], user="daemon"))
    for job in (4, 5, 9):
        add(store, job, 60, core_hours=float(job))
    for job in (4, 9):
        os.chown(next(store.glob(f"mpi/{job}-*")), DAEMON.pw_uid, -1)
    assert launches(store, 9) == (1, [])
    found = run_json("report", store, "--anonymize")["mpi"]
    assert found["core_hours"] == 44 and "daemon" not in json.dumps(found)


@needs_root
def test_where_the_users_are_unknown_only_the_stores_owner_is_believed(store):
    count, (said,) = launches(store, 2)
    assert count == 1 and "their owners cannot be checked" in said
    os.chown(next(store.glob("mpi/2-*")), NOBODY.pw_uid, -1)
    count, (said,) = launches(store, 2)
    assert count == 0 and said.startswith("Ignored 1 MPI summary: this machine does not know the job's user")
    os.chown(store, NOBODY.pw_uid, -1)
    assert launches(store, 2)[0] == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"ranks": 33},
        {"nodes": 2},
        {"core_hours": 34.0},
        {"guest_core_hours": 34.0},
        {"run_s": 3700.0},
        {"wait_pct": 99.5},
        {"reclaimable_pct": 31.0},
    ],
    ids=str,
)
def test_figures_must_fit_the_job(store, changes):
    add(store, 3, 60, **changes)
    assert launches(store, 3) == (
        0,
        ["Ignored 1 MPI summary: the figures do not fit the job's CPUs, nodes or run time."],
    )
    assert run_json("report", store)["mpi"]["core_hours"] == 40


def test_a_launch_may_fill_its_job_but_its_launches_together_cannot_exceed_it(store):
    add(store, 3, 0, core_hours=32.0, ranks=32, run_s=3600.0, wait_pct=99.0)
    assert launches(store, 3)[0] == 1
    for at_s in (100, 200, 300, 400):
        add(store, 1, at_s)
    found = run_json("job", 1, store, "--run", 1)
    assert found["mpi"]["core_hours"] == 30 and "Ignored 2 MPI summaries: the figures" in found["warnings"][-1]


def test_a_launch_may_span_the_parts_of_a_heterogeneous_job(store):
    parts = [job_row(f"7+{nth}", JobIDRaw=7 + nth, AllocTRES="cpu=4,gres/gpu=1,node=1") for nth in (0, 1)]
    import_jobs(store, *parts)
    add(store, 7, 60, core_hours=1.0, ranks=8, nodes=2)
    assert launches(store, "7+0")[0] == 1
    add(store, 7, 70, core_hours=1.0, ranks=9)
    assert run_json("report", store)["mpi"]["core_hours"] == 41


def test_links_copies_and_figures_that_are_no_numbers_add_nothing(store):
    good = next(store.glob("mpi/2-*"))
    os.link(good, store / "mpi/2-hard.json")
    shutil.copy(good, store / "mpi/2-copy.json")
    (store / "elsewhere").write_text(good.read_text().replace("30.0", "1.0"))
    (store / "mpi/2-soft.json").symlink_to(store / "elsewhere")
    (store / "mpi/2-nan.json").write_text(good.read_text().replace("30.0", "NaN"))
    (store / "mpi/2-year.json").write_text(
        good.read_text().replace("2026-01-01T00:01:00Z", "0001-01-01T00:00:00+05:00")
    )
    count, said = launches(store, 2)
    assert count == 1 and said[1] == "Ignored 2 MPI summaries: the same launch is in another file."
    assert said[0].startswith("Ignored 2 MPI summaries: the file is damaged, a symbolic link")
