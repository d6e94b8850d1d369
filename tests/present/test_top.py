"""The GPUs' statuses now, from captured Slurm output, published states and stand-in GPUs."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from datetime import UTC, datetime

import pytest
from helpers.monitors import FALLOW
from helpers.standin.gpus import Gpus
from helpers.standin.states import gpu_state, publish
from helpers.support import CAPTURES, refusal, run, run_json, sacct_row, undocumented, write_sacct
from msgspec.structs import replace

from fallow import import_history
from fallow.present.cluster import ClusterView
from fallow.present.gpus import GpuNow
from fallow.present.slurm import QueuedJob, parse_nodes
from fallow.present.snapshot import snapshot_of
from fallow.report.top import why_idle
from fallow.store.folder import locked_store
from fallow.store.states import state_path

NODES = (CAPTURES / "slurm-24.11/scontrol-nodes.txt").read_text()


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Slurm has given out three of g1's four GPUs, and shards of one of g2's two."""
    (tmp_path / "nodes.txt").write_text(NODES)
    for name, line in (("scontrol", f"echo >> {tmp_path}/asked; cat {tmp_path}/nodes.txt"), ("squeue", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with locked_store(tmp_path / "store"):
        return tmp_path / "store"


def report(store, age_s=0, user="u1"):
    now = time.time() - age_s
    idle, taken = (
        gpu_state("g1", n, 7 + n, now, now - 600, held_since=since, user=user) for n, since in enumerate((0, now - 90))
    )
    working = replace(gpu_state("g1", 2, 9, now, None, now), activity="working")
    publish(store, "g1", now, [idle, taken, working, replace(gpu_state("g1", 3, 0, now, now - 600), holders=())])


def statuses(store, node="g1"):
    return [gpu["status"] for gpu in run_json("top", "--store", store)["gpus"] if gpu["node"] == node]


def test_idle_time_counts_from_when_the_job_took_the_gpu(store):
    report(store)
    found = run_json("top", "--store", store)
    assert [(gpu["status"], gpu["idle_s"]) for gpu in found["gpus"]] == [
        *(("idle", pytest.approx(600)), ("idle", pytest.approx(90)), ("working", None), ("free", None)),
        *(("held", None), ("free", None)),
    ]
    assert [(own["gpu_type"], own["idle"]) for own in found["by_gpu_type"]] == [("a100", 2), ("v100", 0)]
    assert [gpu["index"] for gpu in run_json("top", 8, "--store", store)["gpus"]] == [1] and not undocumented(found)


@pytest.mark.parametrize("age_s", [600, -600])
def test_a_node_that_stopped_reporting_is_silent_and_never_idle(age_s, store):
    report(store, age_s)
    assert statuses(store) == ["silent"] * 4
    assert "With silent GPUs: g1" in run("top", "--store", store).stdout


def test_a_damaged_state_silences_its_node_alone(store):
    report(store)
    state_path(store, "g1").write_text("{")
    assert (statuses(store), statuses(store, "g2")) == (["silent"] * 4, ["held", "free"])


def test_no_gpu_is_free_that_slurm_gave_out_or_the_monitor_misses(store):
    now = time.time()
    publish(store, "g1", now, [replace(gpu_state("g1", n, 0, now, now - 9), holders=()) for n in range(3)])
    assert statuses(store) == ["held", "held", "held", "silent"]


@pytest.mark.parametrize(
    ("state", "expected"),
    [("MIXED+DRAIN", ["idle", "idle", "working", "down"]), ("DOWN+NOT_RESPONDING", ["down"] * 4)],
)
def test_a_closed_nodes_gpus_are_not_free(state, expected, store):
    report(store)
    (store.parent / "nodes.txt").write_text(NODES.replace("MIXED+PLANNED", state))
    assert statuses(store) == expected


def test_a_node_that_saves_power_can_take_jobs():
    assert not next(parse_nodes(NODES.replace("MIXED+PLANNED", "IDLE+CLOUD+POWERED_DOWN"))).is_closed


def test_the_monitors_are_shown_while_slurm_is_unreachable(store):
    report(store, user="\x1b[2J[red]")
    (store.parent / "nodes.txt").unlink()
    found, text = run_json("top", "--store", store), run("top", "--store", store).stdout
    assert len(found["gpus"]) == 4 and found["running_jobs"] is None and "Slurm gave no" in found["warnings"][0]
    assert "\x1b" not in text and "[red]" in text


def test_slurm_is_asked_at_most_every_30_s(store):
    now = [0]
    view = ClusterView([store], lambda: now[0])
    for now[0] in range(0, 65, 5):
        assert abs((view.snapshot().time - datetime.now(UTC)).total_seconds()) < 60
    assert (store.parent / "asked").read_text().count("\n") == 3


def test_this_machines_gpus_need_no_set_up(tmp_path):
    gpus = Gpus(tmp_path / "card", "resnet18_small", "empty", "empty")
    gpus[1].run(os.getpid())
    done = subprocess.run([*FALLOW, "top", "--format=json"], env=gpus.environment, capture_output=True, check=True)
    found = json.loads(done.stdout)
    assert found["of"] == "machine" and [gpu["status"] for gpu in found["gpus"]] == ["working", "idle", "free"]
    assert found["gpus"][0]["busy_pct"] > 5 and found["gpus"][1]["users"]


def test_on_a_terminal_it_refreshes_until_it_is_interrupted(tmp_path):
    gpus, (ours, theirs), seen = Gpus(tmp_path / "card", "empty"), pty.openpty(), b""
    process = subprocess.Popen([*FALLOW, "top"], env=gpus.environment | {"TERM": "xterm"}, stdout=theirs)
    try:
        for word in (b"free", b"working"):
            while word not in seen:
                assert select.select([ours], [], [], 120)[0] and len(seen) < 100_000
                seen += os.read(ours, 4096)
            gpus[0].play("resnet18_small")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_bad_input_is_named(tmp_path):
    assert "takes no job" in refusal("top", 7, "--local")
    assert "store" in refusal("top", "--store", tmp_path / "absent")


def test_the_clusters_of_one_store_are_kept_apart(store, tmp_path):
    for name in ("east", "west"):
        import_history(write_sacct(tmp_path / "jobs.txt", [sacct_row(1, Cluster=name)]), store=store)
    report(store)
    publish(store / "clusters/west", "g1", time.time(), [gpu_state("g1", 0, 77, time.time(), time.time() - 99)])
    assert "--cluster-name" in refusal("top", "--store", store)
    (tmp_path / "nodes.txt").write_text(f"{NODES}\nClusterName = east\n")
    assert statuses(store) == ["idle", "idle", "working", "free"]
    assert [gpu["job_ids"] for gpu in run_json("top", "--store", store, "--cluster-name=west")["gpus"]] == [["77"]]


@pytest.mark.parametrize(
    ("held", "others", "changes", "cause"),
    [
        (1, [], {"memory_used_mib": 4096}, "still holds 4.0 GiB"),
        (1, [], {"memory_used_mib": 0, "has_worked": True}, "ended or let go"),
        (1, [], {"memory_used_mib": 0, "has_worked": False}, "No program holds"),
        (1, [], {"memory_used_mib": 0}, "10 min. Look at its output"),
        (2, [GpuNow("g1", 1, "a100", "working")], {}, "1 of its 2 GPUs has run nothing for 10 min. Others"),
        (8, [], {"memory_used_mib": 4096}, "1 of its 8 GPUs has run nothing for 10 min. The others are not measured"),
    ],
)
def test_why_a_gpu_is_idle_follows_from_its_state(held, others, changes, cause):
    job = QueuedJob("7", "7", "u1", None, "gpu", "", "RUNNING", None, None, None, ("g1",), held)
    gpus = [GpuNow("g1", 0, "a100", "idle", 600, **changes), *others]
    said = why_idle(snapshot_of(datetime.now(UTC), "cluster", gpus, [job]))
    assert cause in said and (held == 1 or "cancel" not in said.lower())
