"""A node's present state, from records that are written by hand."""

import os
import stat
import sys

import msgspec
import pytest
from helpers.standin.segments import T0, header, job, ns, steady, ticks

from fallow.model.samples.records import NS
from fallow.monitor.attribution.holdings import Holdings
from fallow.monitor.daemon.activity import Activity
from fallow.monitor.daemon.publisher import Publisher
from fallow.store.folder import locked_store
from fallow.store.states import read_state, write_state

IDLE, BUSY = {"busy_pct": 0, "sm_active_pct": 0, "memory_used_mib": 700}, {"busy_pct": 50}
STEPPED = msgspec.structs.replace(header(start=10), clock_ns=header().clock_ns - 5 * NS)


def state_after(now_s, *records):
    activity, holdings = Activity(), Holdings()
    holder, holding = job(7, 0)
    holdings.holders[holder.key], holdings.open["GPU-0", holder.key] = holder, holding
    activity.take([header(), *records])
    return activity.state(holdings, ns(now_s))


def sparse(start, end):
    return [ticks([second + 1], [[IDLE]]) for second in range(start, end)]


@pytest.mark.parametrize(
    ("records", "activity", "idle_since", "last_active", "last_reading"),
    [
        (steady(0, 30, IDLE), "idle", 0, None, 30),
        ([*steady(0, 10, IDLE), header(start=10), *steady(10, 30, IDLE)], "idle", 0, None, 30),
        ([*steady(0, 5, IDLE), *steady(5, 6, BUSY), *steady(6, 30, IDLE)], "idle", 6, 6, 30),
        ([*steady(0, 28, BUSY), *steady(28, 30, IDLE)], "working", 28, 28, 30),
        (steady(0, 30, {"busy_pct": 0, "sm_active_pct": 0.1}), "working", None, 30, 30),
        ([*steady(0, 5, IDLE), *steady(7, 30, IDLE)], "idle", 0, None, 30),
        ([*steady(0, 5, IDLE), *steady(9, 30, IDLE)], "idle", 9, None, 30),
        ([*steady(0, 5, IDLE), *steady(5, 9, {"memory_used_mib": 1}), *steady(9, 30, IDLE)], "idle", 9, None, 30),
        ([*steady(0, 5, IDLE), *sparse(5, 9), *steady(9, 30, IDLE)], "idle", 8.9, None, 30),
        ([*steady(0, 5, IDLE), *steady(5, 30, {})], "unknown", 0, None, 5),
        ([*steady(0, 2, BUSY), *steady(2, 10, IDLE), STEPPED, *steady(10, 30, IDLE)], "idle", 5, -3, 25),
        ([], "unknown", None, None, None),
    ],
)
def test_a_gpu_is_idle_since_its_last_work_hole_or_clock_step(records, activity, idle_since, last_active, last_reading):
    (gpu,) = state_after(30, *records).gpus
    times = [time and round(time.timestamp() - T0, 3) for time in (gpu.idle_since, gpu.last_active, gpu.last_reading)]
    assert [gpu.activity, *times] == [activity, idle_since, last_active, last_reading]


def test_small_holes_that_lie_minutes_apart_do_not_add_up():
    frames = [frame for start in (0, 70, 140) for frame in steady(start, start + 68, IDLE)]
    (gpu,) = state_after(208, *frames).gpus
    assert (gpu.idle_since.timestamp(), gpu.memory_used_mib) == (T0, 700)
    assert [(holder.job_id, holder.user) for holder in gpu.holders] == [("7", "ann")]


@pytest.mark.parametrize(("idle_s", "at_once"), [(61, True), (30, False)])
def test_only_the_end_of_a_long_idle_spell_is_published_at_once(idle_s, at_once):
    activity = Activity()
    activity.take([header(), *steady(0, idle_s, IDLE), *steady(idle_s, idle_s + 1, BUSY)])
    assert activity.woke == at_once
    activity.state(Holdings(), ns(idle_s + 1))
    assert not activity.woke


def test_publishing_never_waits_for_a_writer_that_takes_nothing():
    publisher, state = Publisher([sys.executable, "-c", "import time; time.sleep(600)"]), state_after(1)
    for _ in range(5000):
        publisher.publish(state)
    process, _ = publisher._writer
    assert process.poll() is None
    publisher.close()
    assert process.wait(60) < 0


def test_a_state_makes_no_store_and_gives_others_nothing(tmp_path):
    state = state_after(1, *steady(0, 1, IDLE))
    write_state(tmp_path, "g1", msgspec.json.encode(state), "group")
    assert not list(tmp_path.iterdir()) and read_state(tmp_path, "g1") is None
    with locked_store(tmp_path):
        before = os.umask(0)
    try:
        for readers in ("all", "group"):
            write_state(tmp_path, "g1", msgspec.json.encode(state), readers)
        write_state(tmp_path, "g2", b"", "group")
    finally:
        os.umask(before)
    assert read_state(tmp_path, "g1") == state
    modes = [stat.S_IMODE((tmp_path / "nodes" / name).stat().st_mode) for name in ("g1/state.json", "g2")]
    assert modes == [0o640, 0o750]
