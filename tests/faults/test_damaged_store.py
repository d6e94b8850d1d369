"""A damaged file of a store is named and skipped, and never read as other numbers."""

import json
import random
import shutil

import pytest
from helpers.support import HOUR, T0, refusal, run, run_json, sacct_row, seeds, write_sacct
from helpers.workloads import DAY, WORK, segment

import fallow
from fallow.store.damage import DamagedError
from fallow.store.parquet import checked

CLUSTER = ("--nodes", 1, "--gpus-per-node", 1)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """One GPU that jobs hold all the time for three months, and samples of two nodes."""
    folder = tmp_path_factory.mktemp("sound")
    jobs = [sacct_row(n + 1, submit=n * 12 * HOUR, run=12 * HOUR, TimelimitRaw=720, User="ann") for n in range(180)]
    fallow.import_history(write_sacct(folder / "log", jobs), store=folder / "store")
    segment(folder / "spool", 0)
    WORK["writer"].run(folder)
    fallow.import_history(segment(folder / "other", DAY, node="g2"), store=folder / "store")
    return folder


@pytest.fixture
def store(template, tmp_path):
    return shutil.copytree(template / "store", tmp_path / "store")


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize("seed", seeds(20, 1000))
def test_a_flipped_bit_is_found_unless_it_is_in_the_checksums_name(template, seed, tmp_path):
    rng = random.Random(seed)
    path = shutil.copy(rng.choice(sorted(template.glob("store/**/*.parquet"))), tmp_path / "file")
    data_ends = len(checked(path)) - len(checked(path).rpartition(b"fallow.crc32")[2]) - len("fallow.crc32") - 1
    sound = path.read_bytes()
    flip(path, rng)
    try:
        assert checked(path)[:data_ends] == sound[:data_ends]
    except DamagedError:
        assert path.read_bytes() != sound


def test_an_import_of_another_month_does_not_count_a_damaged_one(store, tmp_path):
    path = store / "jobs/2026-02.parquet"
    path.write_bytes(path.read_bytes()[:100] + b"damaged!" + path.read_bytes()[108:])
    added = fallow.import_history(write_sacct(tmp_path / "log", [sacct_row(999)]), store=store)
    assert added.total == 181 - 2 * 28 and "2026-02" in str(added.notices)


def test_a_lost_month_is_named_and_does_not_count_as_idle(store, tmp_path):
    flip(store / "jobs/2026-02.parquet", random.Random(1))
    result = run("report", store, *CLUSTER, "--out", tmp_path / "page.html", "--format", "json")
    assert "2026-02.parquet" in result.stderr and "2026-02.parquet" in (tmp_path / "page.html").read_text()
    study = json.loads(result.stdout)
    assert (study["jobs"], study["use"]["used_pct"]) == (180 - 56, pytest.approx(100))
    assert "2026-02.parquet" in refusal("job", 70, store)
    assert "2026-02.parquet" in run("sql", "SELECT count(*) FROM jobs", "--store", store).stderr


def test_an_import_puts_a_damaged_month_aside_and_the_log_restores_it(template, store, tmp_path):
    cut(store / "jobs/2026-02.parquet")
    one = write_sacct(
        tmp_path / "one", [sacct_row(70, submit=69 * 12 * HOUR, run=12 * HOUR, TimelimitRaw=720, User="ann")]
    )
    assert "2026-02.parquet is now 2026-02.damaged-" in run("import", one, "--store", store).stderr
    covers = json.loads((store / "site.json").read_text())["estimated_covers"]
    assert (covers[0][1], covers[1][0]) == (T0 + 31 * DAY, T0 + 59 * DAY)
    run("import", template / "log", "--store", store)
    assert run_json("jobs", store) == run_json("jobs", template / "store")


@pytest.mark.parametrize("table", ["samples", "host_samples", "timeline", "summaries", "periods"])
def test_a_query_skips_a_damaged_file(store, table):
    (path,) = store.glob(f"nodes/g2/{table}/**/*.parquet")
    cut(path)
    result = run("sql", f"SELECT DISTINCT node FROM {table}", "--store", store, "--format", "csv")
    assert result.stdout == ("node\n" if table == "periods" else "node\ng1\n") and str(path) in result.stderr


@pytest.mark.parametrize("command", [("jobs",), ("job", 1), ("notify", "--since", "2026-01-01"), ("price", *CLUSTER)])
def test_commands_name_damaged_summaries(store, command):
    (path,) = store.glob("nodes/g1/summaries/*")
    cut(path)
    assert "warning: A file of the store is damaged and was skipped" in (said := run(*command, store).stderr)
    assert said.count(str(path)) == 1


def test_a_job_is_studied_without_its_damaged_samples(store):
    (path,) = store.glob("nodes/g1/samples/*/*")
    cut(path)
    study = fallow.study_job(1, store)
    assert study.measured_by == "monitor" and (str(path),) in [notice.examples for notice in study.notices]


def test_a_damaged_site_file_is_skipped_but_a_newer_one_is_refused(store):
    cut(store / "site.json")
    result = run("jobs", store, "--format", "json")
    assert len(json.loads(result.stdout)) == 180 and "site.json" in result.stderr
    (store / "site.json").write_text('{"moons": 2}')
    assert "newer Fallow" in refusal("jobs", store)


def test_a_stray_copy_of_a_month_is_not_counted(store):
    shutil.copy(store / "jobs/2026-01.parquet", store / "jobs/2026-01 (1).parquet")
    assert len(run_json("jobs", store)) == 180


@pytest.mark.parametrize("command", [("report",), ("job", 1), ("sql", "SELECT 1", "--store"), ("import", "--store")])
def test_a_newer_store_is_refused_and_left_alone(template, store, command):
    (store / "fallow-store.json").write_text('{"format_version": 2, "more": true}')
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    log = [template / "log"] if command[0] == "import" else []
    assert "format version 2; this Fallow reads 1. Upgrade" in refusal(*command, store, *log)
    with pytest.raises(fallow.InputError, match="format version 2"):
        segment(store.parent / "spool", 99)
        WORK["writer"].run(store.parent)
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before
