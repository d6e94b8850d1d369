"""AMD's real Python package, in several versions, over a stand-in for its C library."""

import grp
import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers.monitors import FALLOW
from helpers.sampling import Sampled
from helpers.standin import gpus as standin
from helpers.support import made, run, run_json

from fallow.model.samples.devices import METRICS
from fallow.model.samples.records import Checkup, Clients


@pytest.fixture
def rocm(node, tmp_path, monkeypatch):
    def install(version="7.0.2", **settings):
        folders = Path(standin.__file__).parent / "rocm", made(f"amdsmi-{version}")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setenv("ROCM_STANDIN", json.dumps(settings))

    node.state.init_status = 9
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamd_smi.so").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    return install


@pytest.mark.parametrize("version", ["5.7.0", "6.0.2", "6.1.1", "6.2.4", "7.0.2"])
def test_every_version_gives_the_same_readings_and_no_placeholder(version, rocm):
    rocm(version)
    found = Sampled(5)
    (device,) = found.devices
    assert (device.probe, device.model) == ("amd-smi", "Stand-in MI250X")
    assert {metric for metric in METRICS if found.known(metric)} == set(device.metrics)
    readings = [set(found.known(metric)) for metric in ("busy_pct", "memory_bandwidth_pct", "power_w")]
    assert readings == [{98}, {12}, {124}]
    assert (set(found.known("memory_used_mib")), device.memory_total_mib) == ({526}, 131_056)
    assert not found.last(Checkup).health[device.uuid].throttled_by
    assert [(client.pid, client.memory_mib) for client in found.last(Clients).clients] == [(os.getpid(), 500)]
    links = [*found.known("nvlink_tx_mib_s"), *found.known("nvlink_rx_mib_s")]
    assert links == pytest.approx([100, 200] * (version != "5.7.0"), rel=0.1)


@pytest.mark.parametrize(
    ("variables", "indexes"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "0,1"}, [0, 1]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, [2]),
        ({"HIP_VISIBLE_DEVICES": "0"}, [5]),
    ],
)
def test_watch_follows_hips_numbers_into_the_runtimes_list(variables, indexes, rocm, tmp_path):
    rocm(hip_ids=[5, 4, 3, 2, 1, 0])
    command = [*FALLOW, "watch", "--quiet", "--summary", tmp_path / "summary.json", "--", "sleep", "2"]
    subprocess.run(command, env=os.environ | variables | {"SLURM_JOB_ID": "1"}, check=True)
    gpus = json.loads((tmp_path / "summary.json").read_text())["gpus"]
    assert sorted(int(gpu["gpu_uuid"][-1]) for gpu in gpus) == indexes


def test_without_the_render_node_memory_is_missing_and_doctor_says_why(rocm, tmp_path):
    rocm(no_render_node=True)
    assert not Sampled().known("memory_used_mib")
    (gpu,) = (check for check in run_json("doctor", "--hooks", tmp_path)["checks"] if check["area"] == "gpus")
    assert gpu["status"] == "problem" and "render and video" in gpu["detail"]


def test_the_monitors_unit_joins_those_of_the_gpus_groups_that_exist(tmp_path, monkeypatch):
    monkeypatch.setattr(grp, "getgrnam", {"render": grp.struct_group(("render", "x", 104, []))}.__getitem__)
    run("monitor", "--store", tmp_path / "store", "--write-setup", tmp_path / "setup")
    assert "\nSupplementaryGroups=render\n" in (tmp_path / "setup/fallow-monitor.service").read_text()
