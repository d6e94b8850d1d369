"""The probes, in a real sampler, against stand-ins for the makers' libraries."""

import math
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers.sampling import Sampled
from helpers.standin import gpus as standin
from helpers.standin.gpus import recording, steady_mean
from helpers.standin.segments import recorded
from helpers.support import CAPTURES, made, run, run_json, undocumented
from hypothesis import given
from hypothesis import strategies as st

from fallow.model.samples.devices import COUNTER_METRICS, METRICS
from fallow.model.samples.records import Checkup, Clients
from fallow.monitor import checkup
from fallow.monitor.sampling.ticker import next_due

MS = 1_000_000
REOPENS = """
from helpers.standin.gpus import Gpus
from fallow.probes.base import ProbeOptions
from fallow.probes.nvml import Nvml
def show(library):
    print(library.readers[0].device.probe, library.readers[0].device.memory_total_mib, library.outdated())
show(early := Nvml(ProbeOptions(), int))
Gpus.of_this_process()[0].fail(0)
show(early)
show(Nvml(ProbeOptions(), int))
"""


@pytest.mark.parametrize("probe", ["nvml-gpm", "dcgm", "nvml"])
def test_every_probe_gives_what_it_offers_and_nothing_else(probe, node, engine):
    """A kernel of one block: the card is busy, and its SMs are not."""
    node.add("one_block", standin.HOPPER if probe == "nvml-gpm" else standin.AMPERE).run(os.getpid(), 500)
    found = Sampled(5, probe="dcgm" if probe == "dcgm" else None, dcgm_address=str(engine))
    (device,) = found.devices
    assert device.probe == probe and device.memory_total_mib > 80_000
    assert {metric for metric in METRICS if found.known(metric)} == set(device.metrics)
    assert {metric for metric in METRICS if len(found.known(metric)) == 1} == set(device.slow_metrics)
    assert sorted(found.known("busy_pct"))[25] >= 98
    assert sorted(found.known("memory_used_mib"))[25] == 526
    assert sorted(found.known("power_w"))[25] == pytest.approx(124, abs=3)
    assert ("sm_active_pct" in device.metrics) == (probe in ("nvml-gpm", "dcgm"))
    assert max(found.known("sm_active_pct"), default=0) <= 10
    if probe == "nvml":
        assert [*found.known("nvlink_tx_mib_s"), *found.known("nvlink_rx_mib_s")] == pytest.approx([100, 200], rel=0.05)
    (health,) = found.last(Checkup).health.values()
    assert (health.sm_clock_mhz, health.temperature_c, health.throttled_by) == (1980, 61, ())
    assert [(client.pid, client.memory_mib) for client in found.last(Clients).clients] == [(os.getpid(), 500)]


def test_gpm_gives_the_recording_row_for_row_and_drops_its_stale_ticks(node):
    rows = range(335, 375)
    node.add(rows)
    found = Sampled(3, all_metrics=True)
    got = list(zip(*(found.series(metric) for metric in METRICS), strict=True))
    wanted = [tuple(recorded(recording()[at]).get(metric, math.nan) for metric in METRICS) for at in rows]
    first = next(at for at in range(5) if got[0] == pytest.approx(wanted[at], nan_ok=True))
    for row, expected in zip(got, wanted[first:], strict=False):
        assert row == pytest.approx(expected, nan_ok=True)
    (stale,) = (row for row in got if math.isnan(row[0]))
    assert all(map(math.isnan, stale[: len(COUNTER_METRICS)])) and stale[METRICS.index("busy_pct")] == 57


def test_an_idle_card_reads_zero_and_not_missing(node):
    node.add("idle_holder")
    assert Sampled().series("sm_active_pct") == [0] * 10


def test_costly_metrics_are_a_mean_over_five_seconds_and_failed_calls_are_not_repeated(node):
    gpu = node.add("gpt2_train", standin.HOPPER & ~standin.NVLINK & ~standin.INSTANT_POWER)
    refusals = []
    found = Sampled(5, lambda _: refusals.append(gpu.refusals))
    assert found.known("tensor_pct") == [pytest.approx(steady_mean("gpt2_train", "tensor_pct"), rel=0.1)]
    assert gpu.costly_reads == 2
    assert len(set(refusals)) == 1 and refusals[0] > 0
    assert not found.known("nvlink_tx_mib_s") and found.known("power_w")


def test_an_old_driver_counts_its_reserve_as_used(node):
    node.add("one_block", standin.OLD).throttle = 0x45
    found = Sampled(5, probe="nvml")
    assert found.devices[0].metrics == ("busy_pct", "memory_used_mib", "power_w")
    assert max(found.known("memory_used_mib")) == 526 + 480
    assert found.last(Checkup).health["GPU-n-0"].throttled_by == ("power_cap", "thermal")


@pytest.mark.parametrize("binding", [None, "nvidia-ml-py-12.535.77"])
@pytest.mark.parametrize("node", [450, 470, 535, 580], indirect=True)
def test_processes_are_listed_with_every_driver_and_binding(node, binding, monkeypatch):
    """Old drivers lack the newest call, and one driver and one binding have a longer struct."""
    if binding:
        monkeypatch.setenv("PYTHONPATH", str(made(binding)))
    gpu, clients = node.add("stencil", standin.AMPERE), {os.getpid(): 500, os.getppid(): 600, 1: 700}
    for pid, mib in clients.items():
        gpu.run(pid, mib)
    found = Sampled(2)
    assert {client.pid: client.memory_mib for client in found.last(Clients).clients} == clients
    assert min(found.known("busy_pct")) > 90


def test_readings_that_fail_at_the_start_are_missing_only_until_they_work(node):
    gpu = node.add("one_block", standin.AMPERE | standin.INSTANT_POWER)
    gpu.fail(standin.STARTING)
    found = Sampled(3, lambda _: gpu.fail(0))
    for metric in ("busy_pct", "memory_used_mib", "power_w"):
        assert math.isnan(found.series(metric)[0]) and found.series(metric)[-1] > 0


def test_counters_and_size_that_failed_at_the_start_are_found_later(node):
    """In a process of its own, because the stand-in serves one node for each time that it is loaded."""
    node.add("one_block").fail(standin.STARTING)
    assert subprocess.check_output([sys.executable, "-c", REOPENS], text=True, cwd=CAPTURES.parent).splitlines() == [
        "nvml None False",
        "nvml None True",
        "nvml-gpm 81559 False",
    ]


def test_memory_that_outlasts_its_process_on_a_gh200_is_nobodys(node):
    gpu = node.add("idle_holder")
    gpu.name = b"NVIDIA GH200 480GB"
    held = Sampled(3, lambda nth: nth == 1 and gpu.run(os.getpid())).series("memory_used_mib")
    assert held[0] == 0 and held[-1] == steady_mean("idle_holder", "memory_used_mib")


def test_a_gb10_has_no_memory_figures_and_doctor_says_so(node, tmp_path):
    node.add("stencil", standin.AMPERE | standin.NO_MEMORY)
    found = Sampled()
    assert found.known("busy_pct") and not found.known("memory_used_mib") and not found.devices[0].memory_total_mib
    (gpu,) = (check for check in run_json("doctor", "--hooks", tmp_path)["checks"] if check["area"] == "gpus")
    assert "memory_used_mib" in gpu["detail"].partition("Not measured")[2]


def test_mig_instances_are_devices_of_their_own(node):
    node.add("stencil", standin.HOPPER | standin.MIG)
    node.add("gpt2_train", parent=0, slices=3)
    node.add("empty", parent=0, slices=1)
    node.add("empty")
    found = Sampled()
    assert [(d.uuid, d.index, round(d.card_share * 7)) for d in found.devices] == [
        ("MIG-n-1", 0, 3),
        ("MIG-n-2", 0, 1),
        ("GPU-n-3", 1, 7),
    ]
    assert found.devices[0].metrics == (*COUNTER_METRICS[:4], "memory_used_mib")
    assert min(found.known("sm_active_pct", 0)[2:]) > 50 and max(found.known("sm_active_pct", 1)) == 0


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 400)), min_size=1, max_size=30))
def test_ticks_stay_on_the_grid_and_never_catch_up(delays):
    due = 0
    for late_ms, work_ms in delays:
        began = due + late_ms * MS
        before, due = due, next_due(due, began, began + work_ms * MS, 100 * MS)
        assert due % (100 * MS) == 0 and due - began >= max(75, work_ms) * MS
        assert due == before + 100 * MS or due - 100 * MS < began + max(75, work_ms) * MS


def test_doctor_says_what_works_and_marks_it_experimental(node, tmp_path):
    node.add("stencil"), node.add("stencil", standin.AMPERE), node.add("empty").fail(standin.FALL_OFF)
    node[0].minor, node[1].minor = 1, 0
    arguments = ("doctor", "--store", tmp_path, "--hooks", tmp_path, "--dcgm-address", tmp_path)
    printed = run_json(*arguments)
    checks = {check["name"]: check for check in printed["checks"]}
    assert [checks[name]["status"] for name in ("nvml-gpm", "nvml", "dcgm")] == ["works", "works", "absent"]
    assert all(checks[name]["experimental"] for name in ("nvml-gpm", "nvml", "dcgm", "amd-smi"))
    assert "only with --probe dcgm" in checks["dcgm"]["detail"]
    assert "sm_active_pct" in checks["GPU 1"]["detail"].partition("Not measured")[2]
    assert "Not measured" not in checks["GPU 0"]["detail"]
    assert [checks[name]["status"] for name in ("GPU 2", "store")] == ["problem", "problem"]
    assert not undocumented(printed)
    assert "[experimental]" in run(*arguments).stdout


def test_doctor_finds_a_monitor_among_more_sockets_than_one_page_lists(monkeypatch):
    with ExitStack() as stack:
        names = [f"fallow-test-{os.getpid()}-{nth}-" for nth in range(200)]
        for name in names:
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0{name}")
        for name in names[::10]:
            monkeypatch.setattr(checkup, "CLAIM_PREFIX", name)
            assert {check.name: check.status for check in checkup.host_checks()}["monitor"] == "works"


def test_doctor_survives_a_gpu_that_crashes_the_driver(node, tmp_path):
    node.add("stencil"), node.add("empty").fail(standin.CRASH)
    checks = run_json("doctor", "--hooks", tmp_path)["checks"]
    assert any("Segmentation fault) on GPU 1" in check["detail"] for check in checks)
    assert [check["status"] for check in checks if check["area"] == "gpus"] == ["works", "problem"]


def test_doctor_names_the_cause_when_there_is_no_gpu(node, tmp_path):
    node.state.init_status = 18
    checks = {check["name"]: check for check in run_json("doctor", "--hooks", tmp_path)["checks"]}
    assert checks["nvml"]["status"] == "absent" and "Reboot" in checks["nvml"]["detail"]
