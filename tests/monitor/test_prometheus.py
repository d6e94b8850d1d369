"""A real Prometheus server: importing dcgm-exporter's series from it, and having it scrape the monitor."""

import json
import socket
import subprocess
import time
import urllib.request
from urllib.parse import urlencode

import pytest
from helpers.monitors import monitoring, until
from helpers.prometheus import prometheus
from helpers.standin import gpus as standin
from helpers.standin.gpus import Gpus
from helpers.standin.steps import Step
from helpers.support import refusal, run, run_json, sacct_row, write_sacct

from fallow import query_store
from fallow.ingest import prometheus as client
from fallow.monitor.daemon.dashboard import dashboard

# Generated series: an hour of scrapes, 30 s apart, that ended a few hours ago.
START = int(time.time()) // 7200 * 7200 - 4 * 3600
PERIOD = ("--since", START - 600, "--until", START + 4000)
# The login is `ops` and `pass word`.
WEB = "basic_auth_users: {ops: '$2b$04$cYahwSmAfWW8E0qxrnwMleLcVACJKLdqZZ/9YTI6xIwJJDMJ2631O'}"


def series(labels, scrapes, **values):
    listed = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return [
        (name, f"DCGM_FI_{name}{{{listed}}} {value} {START + 30 * n}")
        for name, value in values.items()
        for n in scrapes
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    old = {
        "instance": "10.0.0.1:9400",
        "Hostname": "g1.example.org",
        "modelName": "NVIDIA A100",
        "gpu": 0,
        "UUID": "GPU-a",
    }
    new = {"hostname": "g2", "modelName": "NVIDIA H100", "gpu": 0, "UUID": "GPU-b"}
    busy = {
        "DEV_GPU_UTIL": 98,
        "DEV_FB_USED": 1000,
        "DEV_FB_FREE": 39_000,
        "DEV_POWER_USAGE": 120,
        "PROF_PCIE_TX_BYTES": 2**21,
    }
    lines = [
        *series(old | {"hpc_job": 11}, range(1, 41), **busy, PROF_SM_ACTIVE=0.007),
        *series(old | {"hpc_job": 12}, range(21, 41), **busy, PROF_SM_ACTIVE=0.007),
        *series(old, range(41, 61), DEV_GPU_UTIL=0, PROF_SM_ACTIVE=140737488355328),
        *series(old | {"hpc_job": 13}, range(101, 121), **busy),
        *series(
            new | {"GPU_I_ID": 3, "GPU_I_PROFILE": "3g.40gb", "hpc_job": 14},
            range(1, 121),
            PROF_GR_ENGINE_ACTIVE=0.5,
            DEV_POWER_USAGE=300,
        ),
    ]
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "series.txt").write_text(
        "".join(f"{line}\n" for _, line in sorted(lines, key=lambda pair: pair[0])) + "# EOF\n"
    )
    with prometheus(folder) as url:
        yield url


@pytest.mark.parametrize("slice_s", [86_400, 700])
def test_dcgm_exporters_series_are_imported_once(slice_s, server, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_SLICE_S", slice_s)
    part = run_json(
        "import", server, "--store", tmp_path, "--since", START + 300, "--until", START + 900, "--node", "g1"
    )
    whole, again = (run_json("import", f"{server}/graph", "--store", tmp_path, *PERIOD) for _ in range(2))
    assert (part["samples_new"], whole["samples_new"], again["samples_new"], again["samples_read"]) == (20, 180, 0, 200)
    query = (
        "SELECT job_id, round(gpu_hours * 3600), shared_pct, busy_pct, sm_active_pct, power_w, pcie_tx_mib_s "
        "FROM usage ORDER BY 1"
    )
    assert query_store(query, store=tmp_path).rows() == [
        ("11", 900, 50, 98, 0.7, 120, 2),
        ("12", 300, 100, 98, 0.7, 120, 2),
        ("13", 600, 0, 98, None, 120, 2),
        ("14", round(3600 * 3 / 7), 0, 50, None, None, None),
    ]
    free = query_store(
        "SELECT node, sum(gpu_s), max(sm_active_pct) FROM timeline WHERE holder = 'unknown' GROUP BY 1", store=tmp_path
    )
    assert free.rows() == [("g1", 600, None)]


def test_old_and_new_names_give_the_same_figures_and_nodes_that_call_themselves_localhost_stay_apart(tmp_path):
    old = {
        "DEV_GPU_UTIL": 80,
        "DEV_FB_USED": 1000,
        "DEV_FB_FREE": 39_000,
        "DEV_FB_RESERVED": 960,
        "DEV_POWER_USAGE": 120,
    }
    old |= {"PROF_SM_ACTIVE": 0.5, "PROF_SM_OCCUPANCY": 0.4, "PROF_PIPE_TENSOR_ACTIVE": 0.3, "PROF_DRAM_ACTIVE": 0.2}
    new = {"DEV_GPU_UTIL_RATIO": 0.8, "DEV_FB_USED_BYTES": 1000 << 20, "DEV_FB_CAPACITY_BYTES": 40_960 << 20}
    new |= {"PROF_SM_UTIL_RATIO": 0.5, "PROF_SM_OCCUPANCY_RATIO": 0.4, "PROF_TENSOR_UTIL_RATIO": 0.3}
    new |= {"PROF_DRAM_UTIL_RATIO": 0.2, "DEV_BOARD_POWER_WATTS": 120}
    lines = []
    for node, values in {"g1": old, "g2": new}.items():
        labels = {"instance": f"{node}.example.org:9400", "Hostname": "localhost", "gpu": 0, "UUID": f"GPU-{node}"}
        lines += series(labels, range(1, 41), **values)
    (tmp_path / "series.txt").write_text("".join(f"{line}\n" for _, line in lines) + "# EOF\n")
    with prometheus(tmp_path) as url:
        run("import", url, "--store", tmp_path / "store", *PERIOD)
    figures = "busy_pct, sm_active_pct, sm_occupancy_pct, tensor_pct, memory_bandwidth_pct, power_w, memory_peak_mib"
    found = query_store(
        f"SELECT DISTINCT node, {figures}, gpu_memory_total_mib FROM summaries", store=tmp_path / "store"
    )
    assert sorted(found.rows()) == [(node, 80, 50, 40, 30, 20, 120, 1000, 40_960) for node in ("g1", "g2")]


def test_a_nodes_name_and_scale_hold_in_every_slice(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_SLICE_S", 600)
    lines = []
    for host, target in {"g1": "node-a.mgmt:9400", "3f9a1c0b7d2e": "g2:9400", "dcgm-exporter-x7k": "g3:9400"}.items():
        labels = {"instance": target, "Hostname": host, "gpu": 0, "UUID": f"GPU-{host}"}
        lines += series(labels, range(1, 21), DEV_GPU_UTIL_RATIO=1) + series(
            labels, range(21, 41), DEV_GPU_UTIL_RATIO=79
        )
    (tmp_path / "series.txt").write_text("".join(f"{line}\n" for _, line in lines) + "# EOF\n")
    with prometheus(tmp_path) as url:
        run("import", url, "--store", tmp_path / "store", *PERIOD)
    query = "SELECT node, round(sum(busy_pct * gpu_s) / sum(gpu_s)) AS busy FROM timeline GROUP BY 1 ORDER BY 1"
    assert query_store(query, store=tmp_path / "store").rows() == [("g1", 40), ("g2", 40), ("g3", 40)]


def test_a_server_that_has_nothing_or_is_not_there_is_named(server, tmp_path):
    empty = refusal("import", server, "--store", tmp_path, "--since=400d", "--until=399d")
    assert "no dcgm-exporter series" in empty
    assert "no Prometheus API" in refusal("import", f"{server}/elsewhere", "--store", tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert (
            "cannot reach"
            in run("import", f"http://127.0.0.1:{closed.getsockname()[1]}", "--store", tmp_path, status=1).stderr
        )


def test_a_login_is_sent_and_never_shown(tmp_path):
    with prometheus(tmp_path, web=WEB) as url:
        assert "wants a login" in refusal("import", url, "--store", tmp_path / "store")
        source, log = url.replace("//", "//ops:pass%20word@"), write_sacct(tmp_path / "log", [sacct_row(1)])
        refused = refusal("import", source, "--store", tmp_path / "store")
        shown = run("import", source, log, "--store", tmp_path / "store").output
    stored = "".join(path.read_text() for path in (tmp_path / "store").rglob("*.json"))
    assert all("no dcgm-exporter series" in text and "word" not in text for text in (refused, shown, stored))


def test_prometheus_scrapes_the_monitor_and_answers_the_dashboard(tmp_path):
    gpus = Gpus(tmp_path / "n", "stencil", "idle_holder", "empty")
    gpus.add("one_block", standin.OLD)
    steps = [Step(tmp_path, job, SLURM_JOB_GPUS=gpu) for job, gpu in ((31, "0"), (32, "0"), (33, "1"))]
    with monitoring(tmp_path, gpus.environment) as monitor:
        scrape = {"job_name": "fallow", "scrape_interval": "1s", "static_configs": [{"targets": [monitor.address]}]}
        with prometheus(tmp_path, json.dumps({"scrape_configs": [scrape]})) as url:

            def answer(query):
                with urllib.request.urlopen(
                    f"{url}/api/v1/query?{urlencode({'query': query.replace('$node', '.*')})}"
                ) as reply:
                    return [float(found["value"][1]) for found in json.load(reply)["data"]["result"]]

            until(lambda: answer("count_over_time(fallow_gpu_temperature_celsius[1m]) > 1"))
            panels = {panel["title"]: answer(panel["targets"][0]["expr"]) for panel in dashboard()["panels"]}
        checked = subprocess.run(
            ["promtool", "check", "metrics"], input=monitor.metrics(), text=True, capture_output=True
        )
    for step in steps:
        step.end()
    assert checked.returncode == 0, checked.stderr
    assert all(panels.values()) and (panels["GPUs held"], panels["Held but idle"]) == ([2], [1])
    assert (
        panels["SM activity"] == pytest.approx([0.97, 0, 0], abs=0.03)
        and len(panels["Busy time (not a measure of work)"]) == 4
    )
    assert sorted(panels["SM activity by job (GPU-wide where shared)"]) == pytest.approx([0, 0.97, 0.97], abs=0.03)
