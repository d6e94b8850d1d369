"""What the pages and the API say, on good input and bad."""

import csv
import io
import shutil
import subprocess
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.monitors import until
from helpers.portal import (
    ANN,
    ANNS_JOB,
    ANNS_LIVE_JOB,
    BEGAN,
    MARKUP,
    NODES,
    OPERATOR,
    finished,
    ready,
    serving,
    slurm_commands,
    small_store,
)
from helpers.standin.states import gpu_state, publish
from helpers.support import HOUR, T0, refusal, run, run_json, sacct_row, undocumented, write_sacct

from fallow import import_history
from fallow.model.jobs.table import SCHEMA
from fallow.recommend.proposal import _OPTIONS
from fallow.web.routes.whatif import FIELDS


def test_a_jobs_json_is_that_of_the_command(served):
    ours = served.portal.client(ANN).get(f"api/jobs/{ANNS_JOB}").json()
    assert ours == run_json("job", ANNS_JOB, served.folder / "store") | {"runs": 1, "now": None}


def test_zooming_gets_single_samples_and_a_wide_view_their_range(served):
    client = served.portal.client(ANN)
    close = client.get(f"api/jobs/{ANNS_JOB}/samples?since_ms=2000&until_ms=4000").json()
    assert (close["since_ms"], close["step_ms"]) == (2000, 100)
    assert close["gpus"][0]["series"]["sm"]["mean"] == [0] * 14 + [80] * 6
    wide = client.get(f"api/jobs/{ANNS_JOB}/samples?until_ms=3600000").json()
    assert wide["step_ms"] > 2000 and set(wide["gpus"][0]["series"]["sm"]["most"][:-1]) == {80}


def test_a_running_job_that_the_store_lacks_is_listed_and_explained(served):
    client = served.portal.client(ANN)
    assert [job["job_id"] for job in client.get("api/jobs?state=R").json()] == [ANNS_LIVE_JOB]
    assert "have run nothing for 10 min" in client.get(f"api/jobs/{ANNS_LIVE_JOB}").json()["now"]["why_idle"]


def test_every_field_of_the_api_is_documented(served):
    paths = ["me", "now", "jobs", f"jobs/{ANNS_LIVE_JOB}", f"jobs/{ANNS_JOB}/samples", "usage", f"user?name={ANN}"]
    paths += ["account?name=lab-ann", "cluster", "whatif", f"whatif/{served.whatif}"]
    client = served.portal.client(OPERATOR)
    answers = [client.get(f"api/{path}").raise_for_status().json() for path in paths]
    answers[3].pop("job")
    answers[2] = [{name: value for name, value in job.items() if name not in SCHEMA} for job in answers[2]]
    answers[6]["worst_jobs"] = answers[7]["worst_jobs"] = []
    assert undocumented(answers) == set()
    assert "/api/jobs/{job_id}/samples" in client.get("api/").json()["paths"]


def test_pages_of_a_list_add_up_to_its_export(served):
    client = served.portal.client(ANN)
    pages = [client.get(f"api/jobs?sort=-wait_s&limit=30&offset={offset}") for offset in (0, 30, 60)]
    exported = list(csv.DictReader(io.StringIO(client.get("jobs.csv?sort=-wait_s").text)))
    assert [job["job_id"] for page in pages for job in page.json()] == [row["job_id"] for row in exported]
    assert pages[0].headers["x-total-count"] == str(len(exported)) == "83" and "alloc_tres" in exported[0]


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("api/jobs?sort=password", 400, "cannot sort by"),
        ("api/jobs?limit=1001", 400, "limit"),
        ("api/jobs?offset=100000", 400, "first 100,000"),
        ("api/jobs?since=soon", 400, "is not a time"),
        ("api/jobs?since=2026-02-01&until=2026-01-01", 400, "earlier"),
        ("api/jobs?finding=bad", 400, "no finding"),
        ("api/usage?by=colour", 400, "`by` is wrong"),
        (f"api/jobs/{ANNS_JOB}?run=0", 400, "no run 0"),
        (f"api/jobs/{ANNS_JOB}/samples?until_ms=99999999999", 400, "at most 4.0 h"),
        ("api/jobs/..%2F..%2Fetc", 404, "no such"),
        ("api/jobs/99999999999999999999", 404, "no such job"),
        ("scripts/layout.html", 404, "no such script"),
    ],
)
def test_bad_input_is_named(served, address, status, cause):
    found = served.portal.client(ANN).get(address)
    assert found.status_code == status and cause.lower() in found.text.lower()


@pytest.mark.parametrize("page", ["jobs", "user", "usage", "cluster", f"statement?user={ANN}&"])
@pytest.mark.parametrize(
    "period", ["since=0001-01-02", "since=9999-01-01", "until=1960-01-01", "until=9999-12-31", "since=1s"]
)
def test_no_period_breaks_a_page(served, page, period):
    assert served.portal.client(ANN).get(f"{page}{'?' * ('?' not in page)}{period}").status_code < 500


@pytest.mark.parametrize("text", ["(", "%", "\\", "\0", "' OR 1=1", MARKUP, "^.*$"])
def test_a_search_is_text(served, text):
    client = served.portal.client(ANN)
    for name in ("q", "user", "partition", "state"):
        found = client.get("api/jobs", params={name: text}).json()
        assert len(found) == (name == "q" and text == MARKUP)
        assert MARKUP not in client.get("jobs", params={name: text}).text


@pytest.mark.parametrize(
    ("scenarios", "cause"),
    [
        ([], "from 1 to 4"),
        ([{"load_pct": 5}] * 5, "from 1 to 4"),
        ([{"name": "nothing"}], "changes nothing"),
        ([{"max_time": "soon"}], "scenario 1: max_time"),
        ([{"new_config": "Inc\\\nlude /etc/passwd"}], "without Include"),
        ([{"new-config": ["/etc/passwd"]}], "text of one file"),
    ],
)
def test_a_what_if_is_checked_before_it_runs_and_names_no_file(served, scenarios, cause):
    found = served.portal.client(OPERATOR).post("api/whatif", json={"scenarios": scenarios})
    assert found.status_code == 400 and cause in found.json()["error"]


def test_a_what_if_is_that_of_the_command(served, tmp_path):
    client, store = served.portal.client(OPERATOR), served.folder / "store"
    theirs = run_json("whatif", store, "--add-gpus=h100=4", "--out", tmp_path / "out")
    ours = client.get(f"api/whatif/{served.whatif}").json()["result"]
    assert ours["scenarios"][0]["mean_wait_s"] == theirs["scenarios"][0]["mean_wait_s"] and ours["fit"] == theirs["fit"]
    with zipfile.ZipFile(io.BytesIO(client.get(f"whatif/{served.whatif}/files.zip").content)) as archive:
        names = sorted(name.rpartition("/")[2] for name in archive.namelist())
    assert names == sorted(path.name for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_a_pasted_configuration_is_replayed(served):
    client = served.portal.client(OPERATOR)
    task = client.post("api/whatif", json={"scenarios": [{"new_config": NODES.replace("[1-2]", "[1-3]")}]}).json()
    assert finished(client, task)["result"]["scenarios"][0]["capacity"] == 12


def test_the_form_has_every_change_of_the_command():
    assert {*FIELDS, "name", "new_config"} == {name.replace("-", "_") for name in _OPTIONS}


def test_a_huge_request_is_refused(served):
    assert served.portal.client(OPERATOR).post("whatif", content=b"x" * (2**21 + 1)).status_code == 413


def test_faults_leave_the_other_pages_working_and_imports_appear(tmp_path):
    store, commands, began = small_store(tmp_path), slurm_commands(tmp_path), time.monotonic()
    (tmp_path / "nodes.txt").unlink()
    publish(store, "g1", time.time() - 600, [gpu_state("g1", 0, 1, time.time() - 600, time.time() - 900)])
    for path in store.glob("nodes/g1/timeline/*"):
        path.write_bytes(b"damaged")
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    with serving(tmp_path, store, path=commands) as portal:
        ready(client := portal.owner())
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(client.get, ["", "api/now", "jobs", "user", "cluster", f"jobs/{ANNS_JOB}"] * 4))
        assert {found.status_code for found in answers} == {200} and "is damaged" in answers[-1].text
        now = answers[1].json()
        assert [gpu["status"] for gpu in now["gpus"]] == ["silent"] and "Slurm gave no" in now["warnings"][0]
        assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before
        import_history(write_sacct(tmp_path / "more.txt", [sacct_row(88, BEGAN - T0 + 90 * HOUR)]), store=store)
        until(lambda: client.get("api/jobs/88").status_code == 200 or time.sleep(0.5), 240)
    asked = (tmp_path / "asked").read_text().count("scontrol")
    # Each reading of the store may also ask which nodes the cluster has.
    assert asked <= 3 + (time.monotonic() - began) / 30


def test_each_of_a_stores_clusters_has_its_own_pages(tmp_path):
    for name in ("east", "west"):
        rows = [sacct_row(n, n * HOUR, Cluster=name, User=f"of-{name}") for n in range(1, 30)]
        import_history(write_sacct(tmp_path / f"{name}.txt", rows), store=tmp_path / "store")
    publish(
        tmp_path / "store/clusters/west", "w1", time.time(), [gpu_state("w1", 0, 77, time.time(), time.time() - 99)]
    )
    with serving(tmp_path, tmp_path / "store") as portal:
        ready(client := portal.owner())
        for name in ("east", "west"):
            assert client.get(f"api/jobs/7?cluster={name}").json()["job"]["user"] == f"of-{name}"
            assert len(client.get(f"api/now?cluster={name}").json()["gpus"]) == (name == "west")
        assert "jobs/7?cluster=west" in client.get("jobs?cluster=west").text
        assert client.get("jobs?cluster=north").status_code == 404


def test_without_a_store_or_slurm_it_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "try --demo" in refusal("serve", "--listen=0")


def test_the_unit_is_one_that_systemd_accepts(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd: apt-get install systemd")
    run("serve", tmp_path / "a store", "--write-setup", tmp_path, "--url", "https://hpc.example.org/gpus")
    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "fallow-portal.service"], capture_output=True, text=True
    )
    assert (done.returncode, "fallow-portal" in done.stderr) == (0, False), done.stderr
    assert '/a store" --listen=/run/fallow-portal/portal.sock' in (tmp_path / "fallow-portal.service").read_text()
    assert "location /gpus/ {" in (tmp_path / "fallow-nginx.conf").read_text()


def test_a_report_that_failed_is_tried_again_only_on_request(tmp_path):
    with serving(tmp_path, small_store(tmp_path), settings='[portal]\ntask_time = "100ms"') as portal:
        ready(client := portal.owner())
        foreign = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
        assert client.get("report", headers=foreign).headers["location"] == "./cluster"
        failed = ready(client, "api/report")
        assert failed.status_code == 409 and client.get("api/report").json() == failed.json()
        assert "task_time" in client.get("report").text and client.post("report").status_code == 303
        assert client.get("api/report").json()["id"] != failed.json()["id"]


def test_only_a_real_hole_in_the_log_is_called_missing(served, tmp_path):
    assert "lack" not in served.portal.client(ANN).get("user").text.partition("<main")[2]
    rows = [sacct_row(n, n * HOUR) for n in (*range(1, 200), *range(500, 700))]
    import_history(write_sacct(tmp_path / "log", rows), store=tmp_path / "store")
    with serving(tmp_path, tmp_path / "store") as portal:
        ready(client := portal.owner())
        assert all("seems to lack 1" in client.get(page).text for page in ("usage", "cluster", "user?name=u1"))
        (tmp_path / "store/jobs/2026-01.parquet").write_bytes(b"PAR1")
        until(lambda: client.get("api/jobs").json() == [] or time.sleep(0.5), 240)
        assert all("is damaged" in client.get(page).text for page in ("usage", "user", "jobs", "jobs/7"))
