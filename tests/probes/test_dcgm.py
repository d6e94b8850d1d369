"""The DCGM probe, against a stand-in host engine."""

import math

from helpers.sampling import Sampled
from helpers.standin import gpus as standin
from helpers.support import run_json


def test_by_default_the_sites_engine_is_left_alone(node, engine):
    node.add("empty", standin.AMPERE)
    assert Sampled(dcgm_address=str(engine)).devices[0].probe == "nvml"
    run_json("doctor", "--hooks", engine, "--dcgm-address", engine)
    assert not (engine / "calls").exists()


def test_dcgm_is_matched_by_uuid_and_its_blanks_are_missing(node, engine):
    node.add("empty", standin.AMPERE), node.add("empty", standin.AMPERE)
    actions = {1: (engine / "paused").touch, 2: (engine / "paused").unlink, 3: (engine / "uuids").unlink}
    found = Sampled(5, lambda nth: actions.get(nth, int)(), probe="dcgm", dcgm_address=str(engine))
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


def test_a_gpu_that_is_refused_costs_the_others_nothing_and_all_share_one_field_group(node, engine):
    for _ in range(3):
        node.add("empty", standin.AMPERE)
    (engine / "uuids").write_text("GPU-n-0 GPU-n-1 GPU-n-2")
    (engine / "refused").write_text("GPU-n-2")
    found = Sampled(2, probe="dcgm", dcgm_address=str(engine))
    assert [device.probe for device in found.devices] == ["dcgm", "dcgm", "nvml"]
    assert [set(found.known("sm_active_pct", gpu)) for gpu in range(3)] == [{10}, {20}, set()]
    assert (engine / "calls").read_text().splitlines() == ["connect", "field group"]


def test_doctor_warns_against_a_second_engine(node, engine):
    node.add("empty", standin.AMPERE)
    checks = run_json("doctor", "--hooks", engine, "--probe=dcgm", "--dcgm-address", engine / "absent")["checks"]
    assert "not beside a dcgm-exporter" in next(check["detail"] for check in checks if check["name"] == "dcgm")
