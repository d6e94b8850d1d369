"""The real daemon, on stand-in GPUs, under faults."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from helpers.monitors import monitoring, until
from helpers.standin import gpus as standin
from helpers.standin.gpus import Gpus
from helpers.standin.segments import as_recording, header, steady
from helpers.standin.steps import Step
from helpers.support import FULL, refusal, run

from fallow.formats.samples.takes import Take
from fallow.monitor.attribution.processes import user_name
from fallow.monitor.daemon import spool as spooling
from fallow.monitor.daemon.spool import Spool, closed_segments
from fallow.store.states import read_state

READING = {"busy_pct": 50}


@pytest.fixture
def gpus(tmp_path):
    return Gpus(tmp_path / "n", "stencil", "empty")


def seconds(gap):
    return (gap["end"] - gap["start"]).total_seconds()


def state_writer(monitor):
    def found():
        children = Path(f"/proc/{monitor.process.pid}/task/{monitor.process.pid}/children").read_text().split()
        for pid in children:
            with suppress(OSError):
                if b"fallow.store.state_writer" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return int(pid)
        return None

    return until(found)


def published(monitor, condition=lambda state: True):
    return until(lambda: (state := read_state(monitor.store, "g1")) and condition(state) and state)


@pytest.mark.parametrize(("readers", "modes"), [("owner", [0o600, 0o700]), ("all", [0o644, 0o755])])
def test_the_node_publishes_who_holds_each_gpu_and_whether_it_works(readers, modes, gpus, tmp_path):
    step = Step(tmp_path, 31, SLURM_JOB_GPUS="1")
    try:
        with monitoring(tmp_path, gpus.environment, "--flush=2s", f"--readable-by={readers}") as monitor:
            state = published(monitor, lambda state: [gpu.activity for gpu in state.gpus] == ["working", "idle"])
    finally:
        step.end()
    busy, idle = state.gpus
    assert (idle.uuid, idle.index, idle.model, busy.idle_since) == ("GPU-n-1", 1, "Stand-in H100", None)
    assert ("31", user_name(os.getuid()) if os.getuid() else None) in [(h.job_id, h.user) for h in idle.holders]
    assert idle.idle_since < idle.last_reading <= state.time and idle.memory_used_mib < busy.memory_used_mib
    path = monitor.store / "nodes/g1/state.json"
    assert [stat.S_IMODE(place.stat().st_mode) for place in (path, path.parent)] == modes


def test_a_stuck_state_writer_holds_nothing_up_and_a_dead_one_is_replaced(gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment, "--flush=2s") as monitor:
        published(monitor)
        os.kill(state_writer(monitor), signal.SIGKILL)
        killed_at = time.time()
        published(monitor, lambda state: state.time.timestamp() > killed_at)
        os.kill(stuck := state_writer(monitor), signal.SIGSTOP)
        stuck_at = time.time()
        until(lambda: (last := monitor.sql("SELECT max(time) FROM samples").item()) and last.timestamp() > stuck_at + 4)
    until(lambda: not Path(f"/proc/{stuck}").exists())


def test_a_job_is_recorded_and_only_the_group_can_read_it(gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment) as monitor:
        monitor.samples_for(0)
        step = Step(tmp_path, 31, SLURM_JOB_GPUS="0")
        try:
            gpus[0].run(step.pids[0], 1378)
            monitor.shows(r'job_share\{gpu="0",job_id="31".*\} 1.0')
            assert monitor.address.startswith("127.0.0.1:")
            children = Path(f"/proc/{monitor.process.pid}/task/{monitor.process.pid}/children").read_text().split()
            sampler = next(pid for pid in children if b"sampler" in Path(f"/proc/{pid}/cmdline").read_bytes())
            for pid in (monitor.process.pid, sampler, state_writer(monitor)):
                assert not re.search("polars|numpy", Path(f"/proc/{pid}/maps").read_text())
            time.sleep(2)
        finally:
            step.end()
        monitor.shows('job_id="31"', present=False)
    (usage,) = monitor.sql("SELECT * FROM usage").to_dicts()
    assert (usage["job_id"], usage["gpus"], usage["memory_peak_mib"], usage["shared_pct"]) == ("31", 1, 1386, 0)
    assert usage["sm_active_pct"] == pytest.approx(97, abs=4) and usage["host_memory_peak_mib"] > 0
    assert monitor.sql("SELECT DISTINCT holder FROM summaries WHERE gpu_uuid = 'GPU-n-1'").item() == "none"
    assert monitor.sql("SELECT command, job_id FROM processes").rows() == [("sleep", "31")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (monitor.store, *monitor.store.rglob("*"))} == {0o750, 0o640}
    assert stat.S_IMODE(monitor.spool.stat().st_mode) == 0o700 and not closed_segments(monitor.spool)


def test_kill_9_loses_at_most_two_seconds_and_the_time_down_is_a_gap(gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment) as killed:
        killed.samples_for(1.7)
        killed_at = time.time()
        killed.stop(signal.SIGKILL)
    time.sleep(1)
    restarted_at = time.time()
    with monitoring(tmp_path, gpus.environment, "--readable-by=all") as monitor:
        monitor.samples_for(0)
    times = monitor.sql("SELECT time FROM samples WHERE gpu_uuid = 'GPU-n-0'")["time"].dt.epoch("ms") / 1000
    assert times.is_unique().all() and 0 <= killed_at - times.filter(times < killed_at).max() <= 2
    (gap,) = monitor.sql("SELECT * FROM gaps WHERE reason = 'the monitor was not running'").to_dicts()
    assert gap["start"].timestamp() <= killed_at and gap["end"].timestamp() >= restarted_at
    assert {stat.S_IMODE(path.stat().st_mode) for path in monitor.store.glob("nodes/*/samples/*/*")} == {0o644}


@pytest.mark.parametrize(
    ("fault", "reason"), [(standin.HANG, "a GPU call hung on GPU 1"), (standin.CRASH, "Segmentation fault) on GPU 1")]
)
def test_a_hang_or_crash_is_a_gap_and_sampling_goes_on(fault, reason, gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment) as monitor:
        monitor.samples_for(0.6)
        gpus[1].fail(fault, once=True)
        monitor.shows(r"restarts_total\S* 1.0")
        failed_at = time.time()
        time.sleep(2.5)
    gaps = [gap for gap in monitor.sql("SELECT * FROM gaps").to_dicts() if reason in gap["reason"]]
    assert {gap["gpu_uuid"] for gap in gaps} == {"GPU-n-0", "GPU-n-1"}
    times = monitor.sql("SELECT time FROM samples WHERE gpu_uuid = 'GPU-n-1'")["time"]
    assert times.max().timestamp() > failed_at and not times.is_between(gaps[0]["start"], gaps[0]["end"], "none").any()
    (held_s, measured_s, idle_s) = monitor.sql(
        "SELECT held_s, measured_s, idle_s FROM summaries WHERE gpu_uuid = 'GPU-n-0'"
    ).row(0)
    assert held_s - measured_s >= seconds(gaps[0]) - 0.2 and idle_s == 0


def test_a_card_that_keeps_crashing_or_falls_off_costs_the_others_little(gpus, tmp_path):
    gpus.add("empty")
    with monitoring(tmp_path, gpus.environment) as monitor:
        monitor.samples_for(0)
        gpus[2].fail(standin.FALL_OFF)
        time.sleep(2.2)
        gpus[1].fail(standin.CRASH)
        monitor.logs("set aside")
        aside_at = time.time()
        time.sleep(3)
        monitor.shows(r"restarts_total\S* 2.0")
    last = dict(monitor.sql("SELECT gpu_uuid, max(time) FROM samples GROUP BY 1").rows())
    assert last["GPU-n-2"] < last["GPU-n-1"] and last["GPU-n-1"].timestamp() < aside_at < last["GPU-n-0"].timestamp()
    reasons = dict(monitor.sql("SELECT gpu_uuid, reason FROM gaps ORDER BY start").rows())
    assert "set aside" in reasons["GPU-n-1"] and "GPU-n-2" in reasons


def test_an_absent_store_is_caught_up(gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment, "--flush=2s", store=tmp_path / "mount/store") as monitor:
        monitor.logs("Samples wait in the spool: there is no store")
        until(lambda: len(closed_segments(monitor.spool)) > 2)
        mounted_at = time.time()
        (tmp_path / "mount").mkdir()
        monitor.shows("store_written_timestamp_seconds{")
    times = monitor.sql("SELECT time FROM samples WHERE gpu_uuid = 'GPU-n-0'")["time"].sort()
    assert times.min().timestamp() < mounted_at - 2 and times.is_unique().all()
    assert monitor.sql("SELECT sum(measured_s) FROM summaries").item() == pytest.approx(len(times) / 5, abs=0.4)


def test_a_store_that_hangs_does_not_stop_the_sampling(gpus, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/fallow-store.json").write_text('{"format_version": 1}')
    (tmp_path / "store/nodes/g1/timeline").mkdir(parents=True)
    os.mkfifo(fifo := tmp_path / f"store/nodes/g1/timeline/{time.strftime('%Y-%m-%d', time.gmtime())}.monitor.parquet")
    with monitoring(tmp_path, gpus.environment, "--flush=1s") as monitor, fifo.open("wb"):
        # The pipe opens once the writer reads it, and holds the writer until it is closed.
        waiting = len(closed_segments(monitor.spool))
        until(lambda: len(closed_segments(monitor.spool)) >= waiting + 6)
        fifo.unlink()
    assert not closed_segments(monitor.spool)
    assert monitor.sql("SELECT sum(measured_s) FROM summaries").item() > 6


@pytest.mark.parametrize("step_s", [3600, -3600] if FULL else [-3600])
def test_a_clock_step_moves_times_and_bends_no_duration(step_s, gpus, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "clock.so", standin.HERE / "clock.c"], check=True)
    stepped = {"LD_PRELOAD": str(tmp_path / "clock.so"), "CLOCK_STEP": str(tmp_path / "step")}
    began = time.time()
    with monitoring(tmp_path, gpus.environment | stepped) as monitor:
        monitor.samples_for(0)
        (tmp_path / "step").write_text(str(step_s))
        monitor.logs("the clock stepped")
        time.sleep(1)
    lasted = time.time() - began
    offsets = monitor.sql("SELECT time FROM samples")["time"].dt.epoch("s") - began
    assert set((offsets / 3600).round()) == {0, step_s / 3600}
    assert 2 < monitor.sql("SELECT sum(held_s) FROM summaries WHERE gpu_uuid = 'GPU-n-0'").item() < lasted
    (gap,) = monitor.sql("SELECT * FROM gaps WHERE reason LIKE 'the clock%'").to_dicts()
    assert f"{step_s:+}.0 s" in gap["reason"] and seconds(gap) == pytest.approx(max(0, step_s), abs=0.1)


def test_a_second_daemon_is_refused_and_the_first_goes_on(gpus, tmp_path):
    with monitoring(tmp_path, gpus.environment) as first:
        first.samples_for(0)
        for change in (f"--spool={tmp_path}/other", f"--store={tmp_path}/other"):
            second = subprocess.run(
                [*first.command, change], env=gpus.environment, capture_output=True, text=True, timeout=60
            )
            assert second.returncode == 1 and f"a monitor (process {first.process.pid}) already" in second.stderr
    assert first.sql("SELECT gpu_uuid, time FROM samples").is_unique().all()


def test_without_a_gpu_jobs_cpu_time_is_still_recorded(gpus, tmp_path):
    gpus.state.init_status = 9
    with monitoring(tmp_path, gpus.environment) as monitor:
        monitor.logs("No GPU was found")
        step = Step(tmp_path, 31)
        time.sleep(4)
        step.end()
    assert monitor.sql("SELECT job_id, gpus, gpu_hours, cpu_time_s < 0.5 FROM usage").rows() == [("31", 0, None, True)]


def spooled(folder):
    found = [recording for path in closed_segments(folder) for recording in Take(path.read_bytes(), 0, "")]
    return pl.concat(r.samples for r in found)["time"], pl.concat(r.gaps for r in found)


def test_the_spool_is_bounded_and_says_what_it_dropped(tmp_path):
    spool = Spool(tmp_path / "spool", 40_000)
    for start in range(0, 200, 10):
        spool.write([header(start=start), *steady(start, start + 10, READING)])
        assert sum(path.stat().st_size for path in spool.folder.iterdir()) <= 40_000
    spool.close()
    times, gaps = spooled(spool.folder)
    assert times.max() == as_recording(header(), *steady(199, 200, READING)).samples["time"].max()
    assert len(times) == 100 * (20 - spool.dropped_count) < 1000 and set(gaps["reason"]) == {"the spool was full"}
    assert gaps["start"].n_unique() == gaps.height == spool.dropped_count


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=256k,mode=700", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root: sudo make test")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))


@pytest.mark.parametrize("room", [1 << 20, 10_000], ids=["briefly", "for long"])
def test_a_full_disk_delays_samples_and_then_makes_a_gap(room, small_disk, monkeypatch):
    monkeypatch.setattr(spooling, "_MOST_WAITING_BYTES", room)
    spool = Spool(small_disk / "spool", 1 << 20)
    for second, frame in enumerate(steady(0, 100, READING)):
        spool.write([header(start=second), frame] if second % 25 == 0 else [frame])
        if second == 10:
            fill(small_disk)
        if second == 80:
            (small_disk / "filler").unlink()
    spool.close()
    times, gaps = spooled(spool.folder)
    lost_s = (gaps["end"] - gaps["start"]).sum() / 1000
    assert times.is_unique().all() and len(times) / 10 + lost_s == 100 and (lost_s > 0) == (room == 10_000)


def test_a_full_store_is_caught_up(gpus, small_disk, tmp_path):
    with monitoring(tmp_path, gpus.environment, "--flush=2s", store=small_disk / "store") as monitor:
        until((small_disk / "store/fallow-store.json").exists)
        until(
            lambda: (
                not subprocess.run(
                    ["sh", "-c", f"! cat /dev/zero > {small_disk}/filler"], capture_output=True
                ).returncode
            )
        )
        monitor.logs("Samples wait in the spool.*No space")
        (small_disk / "filler").unlink()
    samples = monitor.sql("SELECT gpu_uuid, time FROM samples")
    assert samples.is_unique().all() and not closed_segments(monitor.spool)
    assert monitor.sql("SELECT sum(measured_s) FROM summaries").item() == pytest.approx(samples.height / 10, abs=0.4)


def test_the_unit_is_valid_and_runs_the_monitor_with_the_given_options(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd: apt-get install systemd")
    store = tmp_path / 'a "store" of 100% $HOME'
    run("monitor", "--store", store, "--write-setup", tmp_path / "setup", "--keep=2d", "--all-metrics", "--listen=off")
    unit = tmp_path / "setup/fallow-monitor.service"
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0 and "fallow" not in checked.stderr
    (line,) = re.findall("ExecStart=(.*)", unit.read_text())
    assert line.startswith(
        f'{sys.executable} -P -m fallow monitor "--store={tmp_path}/a \\x22store\\x22 of 100%% $$HOME" '
    )
    flags = line.rpartition('" ')[2].split()
    assert flags == ["--spool=/var/lib/fallow/spool", "--keep=172800s", "--listen=off", "--all-metrics"]
    run("monitor", "--store", store, "--write-setup", tmp_path / "again", *flags)
    assert (tmp_path / "again" / unit.name).read_text() == unit.read_text()
    assert json.loads((tmp_path / "setup/grafana-dashboard.json").read_text())["panels"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--interval=50ms", "from 100ms to 1s"),
        ("--flush=soon", "--flush: 'soon' is not a duration"),
        ("--keep=14", "needs a unit"),
        ("--keep-size=lots", "--keep-size"),
        ("--listen=somewhere", "HOST:PORT"),
        ("--node=../x", "not a node's name"),
        ("--gres-conf=/absent", "cannot read /absent"),
        ("--spool=/dev/null/spool", "cannot use /dev/null/spool as the spool"),
    ],
)
def test_bad_options_are_named(option, message, tmp_path):
    assert message in refusal("monitor", "--store", tmp_path / "store", "--spool", tmp_path / "spool", option)
