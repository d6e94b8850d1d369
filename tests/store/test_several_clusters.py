"""Clusters that share a log or a store stay apart."""

import gzip
import shutil
import stat

import pytest
from helpers.collections import write_collection
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, refusal, run, run_json, sacct_row, write_sacct

import fallow
from fallow.store.folder import locked_store, opened_cluster

RECORD = CAPTURES / "record"
ALPHA, BETA = RECORD / "alpha.txt.gz", RECORD / "beta.txt.gz"
AN_HOUR = pytest.approx(1, abs=0.001)


@pytest.fixture
def use(tmp_path, monkeypatch):
    monkeypatch.setattr("fallow.api.report._replayed", lambda *_, **__: (None, None, None, []))
    return lambda *arguments: run_json("report", *arguments, "--out", tmp_path / "r.html")["use"]


def joined(path):
    first, second = (gzip.decompress(log.read_bytes()) for log in (ALPHA, BETA))
    path.write_bytes(first + second.partition(b"\n")[2])
    return path


def without_names(log, path):
    rows = (line.split("|") for line in gzip.decompress(log.read_bytes()).decode().splitlines())
    path.write_text("".join("|".join(cells[:2] + cells[3:]) + "\n" for cells in rows))
    return path


def test_two_imports_give_each_cluster_its_own_nodes_and_figures(use, tmp_path):
    store = tmp_path / "store"
    run("import", ALPHA, "--store", store, "--cluster", RECORD / "alpha.toml")
    assert run_json("import", BETA, "--store", store, "--nodes", 4, "--gpus-per-node", 4)["total"] == 4002 + 1723
    for command in (("report", "--out", tmp_path / "r.html"), ("usage",), ("price",), ("simulate",)):
        assert "--cluster-name among alpha and beta" in refusal(*command, store)
    assert "no cluster 'gamma'" in refusal("jobs", store, "--cluster-name", "gamma")
    assert use(store, "--cluster-name", "Alpha") == use(ALPHA, "--cluster", RECORD / "alpha.toml")
    assert use(store, "--cluster-name", "beta") == use(BETA, "--nodes", 4, "--gpus-per-node", 4)
    assert run_json("usage", store, "--cluster-name", "beta") == run_json("usage", BETA)
    assert len(run_json("jobs", store)) == 5725 and run("jobs", store, "--limit", 9).stdout.startswith("cluster")
    for table, count in (("jobs", "count(*)"), ("usage_by_user", "sum(jobs)")):
        counts = fallow.query_store(
            f"SELECT cluster, {count} FROM {table} GROUP BY cluster ORDER BY cluster", store=store
        )
        assert counts.rows() == [("alpha", 4002), ("beta", 1723)]


def test_one_log_of_two_clusters_is_split(use, tmp_path):
    log, store = joined(tmp_path / "log"), tmp_path / "store"
    assert "alpha and beta" in refusal("import", log, "--store", store, "--cluster", RECORD / "alpha.toml")
    run("import", log, "--store", store)
    assert run_json("import", log, "--store", store)["import_id"] is None
    for name, alone in (("alpha", ALPHA), ("beta", BETA)):
        assert use(log, "--cluster-name", name) == use(store, "--cluster-name", name) == use(alone)


def test_a_format_1_store_that_mixed_two_clusters_opens_whole_and_apart(use, tmp_path):
    """The release wrote it, from the first 300 jobs of alpha with its description, and then of beta."""
    store = shutil.copytree(CAPTURES / "format-1/two-clusters", tmp_path / "store")
    assert len(run_json("jobs", store)) == 600
    assert [use(store, "--cluster-name", name)["capacity"] for name in ("alpha", "beta")] == [32, 28]
    run("import", BETA, "--store", store)
    assert len(run_json("jobs", store)) == 300 + 1723
    assert run_json("usage", store, "--cluster-name", "beta") == run_json("usage", BETA)


def test_logs_without_names_are_named_by_the_option_or_told_apart_by_their_nodes(tmp_path):
    alpha, beta = (without_names(log, tmp_path / log.stem) for log in (ALPHA, BETA))
    for sources, names in (((alpha, ALPHA), {"alpha": 4002}), ((alpha, BETA), {"unnamed": 4002, "beta": 1723})):
        store = tmp_path / str(len(names))
        for source in sources:
            run("import", source, "--store", store)
        assert {name: len(run_json("jobs", store, "--cluster-name", name)) for name in names} == names
        assert len(run_json("jobs", store)) == len(run_json("jobs", *sources)) == sum(names.values())
    assert "Give --cluster-name" in refusal("import", beta, "--store", store)
    assert run_json("import", beta, "--store", store, "--cluster-name", "beta")["new"] == 0
    assert run_json("import", alpha, "--store", store, "--cluster-name", "unnamed")["new"] == 0


def test_each_cluster_keeps_its_own_snapshots_period_and_down_time(use, tmp_path):
    for name, gpus, days, down in (("alpha", 4, 1, []), ("beta", 8, 3, [("g1", 2 * HOUR, 3 * HOUR)])):
        rows = [sacct_row(1, Cluster=name, NodeList="g1")]
        source = write_collection(tmp_path / name, 0, days * 24 * HOUR, rows, {"g1": gpus}, name=name, down=down)
        run("import", source, "--store", tmp_path / "store")
    found = (use(tmp_path / "store", "--cluster-name", name) for name in ("alpha", "beta"))
    assert [(own["capacity_hours"], own["down_hours"]) for own in found] == [(4 * 24, 0), (8 * 72, 8)]


def test_down_time_of_another_cluster_is_left_out_aloud(tmp_path):
    imported = run("import", ALPHA, CAPTURES / "slurm-24.11/sacctmgr-event.txt", "--store", tmp_path)
    assert "down time is of other clusters" in imported.stderr and "lab" in imported.stderr


@pytest.mark.parametrize("order", [("alpha", "beta"), ("beta", "alpha")])
def test_samples_go_to_the_job_of_their_own_cluster(order, tmp_path):
    for name in order:
        run("import", RECORD / f"sameid-{name}.txt", "--store", tmp_path)
    run("import", RECORD / "idle1h.csv.gz", "--store", tmp_path, "--job", 7, "--node", "g1", "--timezone", "UTC")
    assert {job["user"]: job["idle_gpu_hours"] for job in run_json("jobs", tmp_path)} == {"ann": AN_HOUR, "bob": None}
    wasted = [run_json("usage", tmp_path, "--cluster-name", name)[0]["wasted_gpu_hours"] for name in ("alpha", "beta")]
    assert wasted == [AN_HOUR, None]
    assert "alpha (of ann) and beta (of bob)" in refusal("job", 7, tmp_path)
    assert run_json("job", 7, tmp_path, "--cluster-name", "alpha")["wasted_gpu_hours"] == AN_HOUR


def test_named_samples_tell_apart_jobs_that_agree_in_all_else(tmp_path):
    store, samples = tmp_path / "store", (RECORD / "idle1h.csv.gz", "--job", 7, "--node", "g1", "--timezone", "UTC")
    rows = [sacct_row(7, Cluster=name, NodeList="g1") for name in ("alpha", "beta")]
    run("import", write_sacct(tmp_path / "log", rows), "--store", store)
    assert "alpha and beta each ran a job 7 there" in refusal("import", *samples, "--store", store)
    run("import", *samples, "--store", store, "--cluster-name", "alpha")
    with locked_store(store):
        folder = opened_cluster(store, "beta")
    fill(folder, recording(7, 0, HOUR, [gpu(50, busy=75)]))
    assert {job["cluster"]: job["idle_gpu_hours"] for job in run_json("jobs", store)} == {
        "alpha": AN_HOUR,
        "beta": 0.25,
    }
    assert fallow.query_store(
        "SELECT DISTINCT cluster, source FROM summaries ORDER BY cluster", store=store
    ).rows() == [("alpha", "nvidia-smi"), ("beta", "monitor")]


def test_a_federations_siblings_are_not_merged_and_the_revoked_one_is_no_job(tmp_path):
    ran = sacct_row(67108865, wait=60, Cluster="beta")
    revoked = ran | {"Cluster": "alpha", "State": "REVOKED", "End": ran["Start"], "ElapsedRaw": 0}
    log = write_sacct(tmp_path / "log", [revoked, ran, sacct_row(2, Cluster="alpha")])
    run("import", log, "--store", tmp_path / "store")
    for source in (log, tmp_path / "store"):
        assert len(run_json("jobs", source)) == 3
        found = (run_json("usage", source, "--cluster-name", name)[0] for name in ("alpha", "beta"))
        assert [(row["jobs"], row["gpu_hours"], row["mean_wait_s"]) for row in found] == [(1, 1, 0), (1, 1, 60)]
    nameless = write_sacct(tmp_path / "nameless", [row | {"Cluster": ""} for row in (revoked, ran)])
    assert [(row["jobs"], row["gpu_hours"]) for row in run_json("usage", nameless)] == [(1, 1)]


@pytest.mark.parametrize(("mode", "others_read"), [(0o2775, True), (0o755, False)])
def test_a_second_cluster_is_as_open_as_the_store_and_its_name_is_no_path(mode, others_read, tmp_path):
    (store := tmp_path / "store").mkdir()
    store.chmod(mode)
    run(
        "import",
        write_sacct(tmp_path / "log", [sacct_row(1, Cluster=name) for name in ("-a", "../../b")]),
        "--store",
        store,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "store"]
    files = [path for path in store.rglob("*") if path.is_file() and path.name != ".lock"]
    assert {bool(path.stat().st_mode & stat.S_IROTH) for path in files} == {others_read}
    assert len(run_json("jobs", store, "--cluster-name", "../../b")) == 1
