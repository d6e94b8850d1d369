"""Logs of `nvidia-smi dmon`, saved on a real H100, and of `dcgmi dmon`."""

import pytest
from helpers.support import CAPTURES, T0, public, refusal, run, run_json

COLUMNS = "--columns=date,time,gpu,pwr,gtemp,mtemp,sm,mem,enc,dec,jpg,ofa,mclk,pclk,rxpci,txpci"


@pytest.mark.parametrize("name", ["dmon.txt", "dmon-dt.txt", "dmon-gpm.csv"])
def test_dmons_sm_column_is_busy_time(name):
    """Each log has the same 16 s, with 6 s of work."""
    (gpu,) = run_json("job", CAPTURES / "gpu" / name)["gpus"]
    assert gpu["busy_pct"] == pytest.approx(37.5, abs=1.5)
    assert gpu["sm_active_pct"] == (pytest.approx(6.2, abs=0.1) if "gpm" in name else None)
    assert gpu["memory_peak_mib"] == (None if name == "dmon.txt" else 1139)


def test_a_log_without_times_says_what_it_assumes_and_cannot_be_stored(tmp_path):
    log = CAPTURES / "gpu/dmon.txt"
    assert "assumed to be 1 s apart" in run("job", log).stderr
    hours = [run_json("job", log, f"--sampled-every={seconds}s")["gpu_hours"] for seconds in (10, 50)]
    assert hours[1] == pytest.approx(5 * hours[0], rel=0.01)
    assert "-o DT" in refusal("import", log, "--store", tmp_path, "--node=g1")


def test_dcgmi_gives_ratios_and_bytes(tmp_path):
    lines = ["#Entity   GPUTL        SMACT        PCIRX        FBUSD", "ID"]
    for _ in range(30):
        lines += [
            "GPU 1     0            N/A          0            0",
            "GPU 0     90           0.450        2097152      800",
        ]
    (tmp_path / "log").write_text("".join(f"{T0 + nth // 2}.000 {line}\n" for nth, line in enumerate(lines)))
    gpus = run_json("job", tmp_path / "log")["gpus"]
    found = [(gpu["busy_pct"], gpu["sm_active_pct"], gpu["pcie_rx_mib_s"], gpu["memory_peak_mib"]) for gpu in gpus]
    assert found == [(90, 45, 2, 800), (0, None, 0, 0)]


def test_unevenly_spaced_rounds_of_real_training_get_a_verdict():
    log = public("gpu-public/h100x8-dmon-pipeline.csv.gz")
    assert "dmon" in refusal("job", log)
    found = run_json("job", log, COLUMNS)
    assert len(found["gpus"]) == 8 and min(gpu["measured_pct"] for gpu in found["gpus"]) > 99
    assert found["gpus"][7]["pcie_rx_mib_s"] == pytest.approx(138, abs=1)
    assert found["findings"] == [] and "too little" not in run("job", log, COLUMNS).stdout.lower()


@pytest.mark.parametrize(("lost_at", "measured_pct"), [(0, 50), (300, 75)])
def test_a_gpu_without_readings_counts_as_unmeasured(lost_at, measured_pct, tmp_path):
    rounds = (f"GPU 0  90\nGPU 1  {90 if n < lost_at else 'N/A'}\n" for n in range(600))
    (tmp_path / "log").write_text("#Entity GPUTL\nID\n" + "".join(rounds))
    found = run_json("job", tmp_path / "log")
    assert (found["measured_pct"], found["busy_pct"]) == (measured_pct, 90) and "per-node=2" in found["sbatch"]
    assert f"GPU 1 has no reading in {600 - lost_at} of its 600 rows" in run("job", tmp_path / "log").stderr


@pytest.mark.parametrize("stamp", ["Jan 05 08:00:00", "0:", "2026-01-05 08:00:00"])
def test_stamps_that_are_no_use_get_advice_about_dmon(stamp, tmp_path):
    (tmp_path / "log").write_text(f"{stamp} #Entity GPUTL\n" + f"{stamp} GPU 0  90\n" * 20)
    assert "ts %.s" in refusal("job", tmp_path / "log")
