"""The probes, in a real sampler, against stand-ins for the makers' libraries."""

import math
import os
import socket
from array import array
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers.standin import gpus as standin
from helpers.standin.gpus import Gpus, recording, steady_mean
from helpers.standin.segments import recorded
from helpers.support import run, run_json, undocumented
from hypothesis import given
from hypothesis import strategies as st

from fallow.model.samples.devices import COUNTER_METRICS, METRICS
from fallow.model.samples.records import Checkup, Clients, Ticks
from fallow.monitor import checkup
from fallow.monitor.sampling.messages import Found, SamplerOptions
from fallow.monitor.sampling.supervisor import Supervisor
from fallow.monitor.sampling.ticker import next_due
from fallow.probes.base import ProbeOptions

LIBRARIES = str(Path(standin.__file__).parent / "libraries")
MS = 1_000_000


@pytest.fixture
def node(tmp_path, monkeypatch):
    gpus = Gpus(tmp_path / "n")
    for name, value in gpus.variables.items():
        monkeypatch.setenv(name, value)
    return gpus


class Sampled:
    def __init__(self, frames=1, each_frame=lambda nth: None, **probes):
        supervisor = Supervisor(SamplerOptions(ProbeOptions(**probes)))
        self.events, ticks = [], []
        with socket.socket() as never:
            never.bind(("127.0.0.1", 0))
            never.listen()
            while len(ticks) < frames:
                assert supervisor.restarts == 0, self.events
                for event in supervisor.poll(never.fileno()):
                    self.events.append(event)
                    if isinstance(event, Found):
                        supervisor.choose(event.devices)
                    elif isinstance(event, Ticks):
                        ticks.append(event)
                        each_frame(len(ticks))
        supervisor.stop()
        self.devices, self.declined = supervisor.found.devices, supervisor.found.declined
        self._values = array("f", b"".join(frame.values for frame in ticks))

    def series(self, metric, gpu=0):
        return list(self._values[gpu * len(METRICS) + METRICS.index(metric) :: len(METRICS) * len(self.devices)])

    def known(self, metric, gpu=0):
        return [value for value in self.series(metric, gpu) if not math.isnan(value)]

    def last(self, kind):
        return [event for event in self.events if isinstance(event, kind)][-1]


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", LIBRARIES)
    (tmp_path / "uuids").write_text("GPU-n-0 GPU-n-1")
    return tmp_path


@pytest.mark.parametrize("probe", ["nvml-gpm", "dcgm", "nvml", "amd-smi"])
def test_every_probe_gives_what_it_offers_and_nothing_else(probe, node, engine):
    """A kernel of one block: the card is busy, and its SMs are not."""
    if probe == "amd-smi":
        node.state.init_status = 9
    node.add("one_block", standin.HOPPER if probe == "nvml-gpm" else standin.AMPERE).run(os.getpid(), 500)
    found = Sampled(5, dcgm_address=str(engine if probe == "dcgm" else engine / "absent"))
    (device,) = found.devices
    assert device.probe == probe and device.memory_total_mib > 80_000
    assert {metric for metric in METRICS if found.known(metric)} == set(device.metrics)
    assert {metric for metric in METRICS if len(found.known(metric)) == 1} == set(device.slow_metrics)
    assert sorted(found.known("busy_pct"))[25] >= 98
    assert sorted(found.known("memory_used_mib"))[25] == 526
    assert sorted(found.known("power_w"))[25] == pytest.approx(124, abs=3)
    assert ("sm_active_pct" in device.metrics) == (probe in ("nvml-gpm", "dcgm"))
    assert max(found.known("sm_active_pct"), default=0) <= 10
    if probe in ("nvml", "amd-smi"):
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


def test_dcgm_is_matched_by_uuid_and_its_blanks_are_missing(node, engine):
    node.add("empty", standin.AMPERE), node.add("empty", standin.AMPERE)
    actions = {1: (engine / "paused").touch, 2: (engine / "paused").unlink, 3: (engine / "uuids").unlink}
    found = Sampled(5, lambda nth: actions.get(nth, int)(), dcgm_address=str(engine))
    assert (set(found.known("sm_active_pct", 0)), set(found.known("sm_active_pct", 1))) == ({10}, {20})
    assert set(found.known("pcie_tx_mib_s")) == {64} and "nvlink_tx_mib_s" not in found.devices[0].metrics
    starting, running, paused, resumed, gone = (found.series("sm_active_pct")[at] for at in (0, 9, 19, 29, 49))
    assert running == resumed == 10 and all(map(math.isnan, (starting, paused, gone)))
    assert len(found.known("busy_pct")) == len(found.series("busy_pct"))


def test_dcgm_is_paused_for_as_long_as_the_sampler_lives(node, engine):
    node.add("empty", standin.AMPERE)
    paused = []
    found = Sampled(1, lambda _: paused.append((engine / "paused").exists()), dcgm_address=str(engine), pause_dcgm=True)
    assert paused == [True] and not (engine / "paused").exists()
    assert found.devices[0].probe == "nvml"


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
    assert "datacenter-gpu-manager" in checks["dcgm"]["detail"]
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
