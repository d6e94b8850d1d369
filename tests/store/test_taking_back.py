"""An import stores only what can be trusted, and can be taken back."""

import gzip
import random
from dataclasses import replace

import pytest
from helpers.collections import node_lines, write_collection
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, refusal, run, run_json, sacct_row, seeds, undocumented, write_sacct

import fallow
from fallow.model.timeline import Timeline
from fallow.store.history import read_store
from fallow.store.measurements import DAILY, RAW

RECORD, DAY = CAPTURES / "record", 24 * HOUR
IDLE_HOUR = RECORD / "idle1h.csv.gz"


@pytest.fixture
def store(tmp_path):
    run("import", RECORD / "onejob.txt", "--store", tmp_path / "store")
    return tmp_path / "store"


def given(store, node="g1", zone="UTC", job=7, log=IDLE_HOUR):
    return "import", log, "--store", store, "--job", job, "--node", node, "--timezone", zone


def idle_hours(store):
    return fallow.query_store("SELECT sum(idle_s) / 3600 FROM summaries", store=store).item()


def content(store):
    """All that a reader can tell of a store."""
    history = read_store(store)
    tables = [
        fallow.query_store(f"SELECT * FROM {name}", store=store).rows() for name in ("jobs", "outages", *DAILY, *RAW)
    ]
    return tables, history.covers, history.estimated_covers, history.described, list(history.snapshots), history.traits


def test_one_gpus_time_is_stored_once_whatever_its_node_is_called(store):
    run(*given(store))
    again = run_json(*given(store, node="gpu01"))
    assert (again["samples_new"], again["import_id"]) == (0, None) and "another node's name" in again["notes"][0]
    assert idle_hours(store) == pytest.approx(1, abs=0.001)
    assert run_json("jobs", store)[0]["idle_gpu_hours"] == pytest.approx(1, abs=0.001)


def test_a_gpu_that_an_earlier_release_stored_under_two_names_counts_once(tmp_path):
    first = recording(7, 0, 360, [gpu(0)])
    store = fill(tmp_path / "store", first, replace(first, node="gpu01"))
    run("import", write_sacct(tmp_path / "log", [sacct_row(7, run=360, NodeList="g1,gpu01")]), "--store", store)
    assert fallow.query_store("SELECT gpus, gpu_hours FROM usage", store=store).rows() == [(1, 0.1)]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"zone": "Asia/Tokyo"}, "They would fit it 9.0 h later, so their time zone is probably wrong"),
        ({"zone": "Asia/Kolkata"}, "5.5 h later"),
        ({"zone": "America/New_York"}, "5.0 h earlier"),
        ({"node": "gpu01"}, "job 7 ran on g1, not on gpu01"),
        ({"job": 77}, "has no job 77, but has job 7 on g1"),
    ],
)
def test_samples_that_miss_their_job_are_refused_with_the_likely_cause(mistake, cause, store):
    before = content(store)
    assert cause in refusal(*given(store, **mistake))
    assert content(store) == before and len(run_json("imports", "--store", store)) == 1


def test_samples_of_another_day_are_refused_with_the_jobs_that_came_with_them(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(7, 3 * DAY, NodeList="g1")])
    assert "Check --job" in refusal(*given(tmp_path / "store"), log)
    assert run_json("jobs", tmp_path / "store") == []


def test_of_a_log_that_outlasts_its_job_only_the_jobs_time_is_the_jobs(tmp_path):
    run(*given(tmp_path / "store"), write_sacct(tmp_path / "log", [sacct_row(7, 600, 0, 900, NodeList="g1")]))
    assert run_json("jobs", tmp_path / "store")[0]["idle_gpu_hours"] == pytest.approx(0.25, abs=0.02)


def test_an_import_that_would_store_no_reading_is_an_error(store, tmp_path):
    header, *lines = gzip.decompress(IDLE_HOUR.read_bytes()).decode().splitlines()
    blanks = (", ".join([*line.split(", ")[:3], "[N/A]", "[N/A]", "81559 MiB", "[N/A]"]) for line in lines[:50])
    (tmp_path / "nulls").write_text("\n".join([header, *blanks, ""]))
    before = content(store)
    assert "no GPU with two readings" in refusal(*given(store, log=tmp_path / "nulls"))
    assert "no reading to store" in refusal(*given(store), "--since", "2026-06-01")
    assert content(store) == before


def test_samples_can_be_taken_back_and_the_others_of_their_day_stay(store):
    fill(store, recording(8, 2 * HOUR, 60, [gpu(50)]))
    before = content(store)
    imported = run_json(*given(store))
    assert [row["samples"] for row in run_json("imports", "--store", store)] == [0, 3601]
    removed = run_json("imports", "--store", store, "--remove", imported["import_id"])
    assert removed["samples_removed"] == 3601 and content(store) == before
    assert not undocumented([removed, imported, run_json("imports", "--store", store)])
    assert "has no import" in refusal("imports", "--store", store, "--remove", imported["import_id"])
    assert run_json(*given(store))["samples_new"] == 3601


def test_the_right_file_can_be_imported_before_the_wrong_one_is_taken_back(tmp_path):
    store, rows = tmp_path / "store", [sacct_row(nth, nth * HOUR) for nth in range(1, 9)]
    wrong, right, again = (
        fallow.import_history(write_sacct(tmp_path / "log", own), store=store) for own in (rows, rows[:5], rows[:5])
    )
    assert right.import_id and again.import_id is None
    assert fallow.remove_import(wrong.import_id, store=store).total == 5
    assert fallow.remove_import(right.import_id, store=store).total == 0


def test_a_snapshot_stays_until_the_last_import_that_brought_it_goes(tmp_path):
    source = CAPTURES / "busy-site/busy-site.zip"
    imports = [fallow.import_history(source, store=tmp_path, where=fallow.Filter(accounts=own)) for own in ("ml", ())]
    for imported, left in zip(imports, (1, 0), strict=True):
        fallow.remove_import(imported.import_id, store=tmp_path)
        assert len(read_store(tmp_path).snapshots) == left


def test_samples_that_were_given_to_another_job_since_stay(tmp_path):
    wrong = run_json(*given(tmp_path, job=9))["import_id"]
    run("import", RECORD / "onejob.txt", "--store", tmp_path)
    right = run_json(*given(tmp_path))["import_id"]
    assert fallow.remove_import(wrong, store=tmp_path).samples_removed == 0
    assert fallow.query_store("SELECT DISTINCT job_id FROM summaries", store=tmp_path).rows() == [("7",)]
    assert fallow.remove_import(right, store=tmp_path).samples_removed == 3601 and not idle_hours(tmp_path)


def test_one_log_can_be_given_to_each_of_its_jobs_in_turn(tmp_path):
    rows = [sacct_row(job, at, 0, 1800, NodeList="g1") for job, at in ((7, 0), (8, 1800))]
    run("import", write_sacct(tmp_path / "log", rows), "--store", tmp_path / "store")
    for job in (7, 8, 8):
        run(*given(tmp_path / "store", job=job))
    found = [job["idle_gpu_hours"] for job in run_json("jobs", tmp_path / "store")]
    assert found == pytest.approx([0.5, 0.5], abs=0.01)
    assert idle_hours(tmp_path / "store") == pytest.approx(1, abs=0.001)


def test_samples_of_more_gpus_than_the_job_held_are_refused(store, tmp_path):
    header, *lines = gzip.decompress(IDLE_HOUR.read_bytes()).decode().splitlines()
    (tmp_path / "two").write_text("\n".join([header, *lines, *(line.replace("GPU-", "GPU-f") for line in lines), ""]))
    assert "are of 2 GPUs, but job 7 held 1" in refusal(*given(store, log=tmp_path / "two"))


def test_an_import_of_two_clusters_is_taken_back_as_one(store, tmp_path):
    before = content(store)
    log = write_sacct(tmp_path / "log", [sacct_row(1, Cluster=name) for name in ("alpha", "beta")])
    assert fallow.remove_import(fallow.import_history(log, store=store).import_id, store=store).removed == 2
    assert content(store) == before and run_json("usage", store)[0]["jobs"] == 1


def seen_on(day, tmp_path, rng):
    """Two days of one history across a month's end, as a collection or a log that is taken on `day` has them."""
    since, now, rows = (day - 2) * DAY, day * DAY, []
    for nth in range(60):
        row = sacct_row(nth + 1, 27 * DAY + nth * 3 * HOUR, 5 * HOUR, 20 * HOUR + nth, NodeList="g1")
        submit, start, end = (
            row[name] - row["Submit"] + 27 * DAY + nth * 3 * HOUR for name in ("Submit", "Start", "End")
        )
        if start >= now > submit:
            rows.append(row | {"State": "PENDING", "Start": "Unknown", "End": "Unknown", "ElapsedRaw": 0})
        elif end >= now > submit:
            rows.append(row | {"State": "RUNNING", "End": "Unknown", "ElapsedRaw": now - start})
        elif now > end >= since:
            rows.append(row)
    if rng.random() < 0.5:
        down = [("g1", 29 * DAY, 31 * DAY if day > 31 else None)] * (29 < day < 34)
        return [write_collection(tmp_path / f"{day}.zip", since, now, rows, {"g1": 4}, down=down)]
    (tmp_path / f"{day}.nodes").write_text(node_lines({"g1": rng.choice([8, 16])}))
    return [write_sacct(tmp_path / f"{day}.txt", rows), "--cluster", tmp_path / f"{day}.nodes"]


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_taking_back_the_last_import_restores_the_store_and_any_order_empties_it(seed, tmp_path):
    rng, store, ids = random.Random(seed), tmp_path / "store", {}
    for day in rng.sample(range(29, 36), 4):
        command = "import", *(source := seen_on(day, tmp_path, rng)), "--store", store
        if ids:
            before = content(store)
            run("imports", "--store", store, "--remove", run_json(*command)["import_id"])
            assert content(store) == before
        ids[run_json(*command)["import_id"]] = set(fallow.read_jobs(source[0])["job_id"])
    for import_id in rng.sample(list(ids), len(ids)):
        run("imports", "--store", store, "--remove", import_id)
        del ids[import_id]
        assert set(fallow.read_jobs(store)["job_id"]) == set().union(*ids.values())
    tables, *site = content(store)
    assert not any(tables) and site == [(), (), Timeline(None), [], frozenset()]
