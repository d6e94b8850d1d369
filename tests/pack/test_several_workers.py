"""Several workers that drain one sweep, and commands that need several GPUs."""

import json
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from helpers.monitors import until
from helpers.support import refusal
from helpers.sweeps import Sweep, work

from fallow.formats.commands import Command
from fallow.pack import roster
from fallow.pack.claims import Claims, gather, joining
from fallow.pack.journal import Attempt, Journal
from fallow.pack.nodes import nodes_to_use
from fallow.pack.options import PackOptions
from fallow.pack.roster import DEAD_AFTER_S, Roster


@pytest.fixture
def sweep(tmp_path):
    with closing(Sweep(tmp_path, gpus=3)) as found:
        yield found


def task(sweep, nth, *options, job=None):
    """A task of an array, or with `job` a node of that job."""
    array = {} if job else {"SLURM_ARRAY_JOB_ID": "70"}
    place = {"SLURM_JOB_ID": job or str(70 + nth), "CUDA_VISIBLE_DEVICES": str(nth), **array}
    return sweep.start("--format=json", "--max-per-gpu=1", *options, **place)


def result(process, status=0):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return json.loads(output)


def test_an_arrays_tasks_run_each_command_once_and_leave_when_none_is_left_for_them(sweep):
    sweep.write(work("slow", until="last"), *(work(f"n{n}", until="go") for n in range(8)))
    tasks = [task(sweep, 0)]
    sweep.wait_for("slow")
    tasks += [task(sweep, nth) for nth in (1, 2)]
    sweep.wait_for("n0", "n1")
    (sweep.folder / "go").touch()
    early = [result(own) for own in tasks[1:]]
    assert all(found["unfinished"] and not found["signal"] for found in early) and tasks[0].poll() is None
    (sweep.folder / "last").touch()
    assert (
        result(tasks[0])["done"]
        == 9
        == len(sweep.journal())
        == len(set(sweep.names("start")))
        == len(sweep.names("start"))
    )
    assert len({run["gpu_uuid"] for run in sweep.journal()}) == 3 and not list(sweep.folder.glob("*/journal-*"))


def test_a_killed_workers_command_is_taken_over_once_its_processes_are_gone(sweep):
    sweep.write(work("a", until="go"), work("b", work=0))
    first = task(sweep, 0, job="7")
    sweep.wait_for("a")
    second = task(sweep, 1, job="7")
    until(lambda: "b" in sweep.names("end"))
    first.send_signal(signal.SIGKILL)
    until(lambda: sweep.names("start").count("a") == 2)
    earlier = sweep.events("start")[0]["pid"]
    assert earlier not in sweep.survivors()
    (sweep.folder / "go").touch()
    assert result(second)["done"] == 2 and [run["outcome"] for run in sweep.journal()] == ["done"] * 2


def test_a_worker_that_was_taken_for_dead_ends_its_run_and_records_nothing(sweep):
    sweep.write(work("a", until="go"))
    process = task(sweep, 0)
    sweep.wait_for("a")
    (claim,) = (folder := sweep.folder / "sweep.txt.pack").glob("claims/[0-9a-f]*.1")
    with closing(Roster(folder, "elsewhere")) as other:
        claim.with_suffix(".2").symlink_to(other.name)
        found = result(process)
    assert sweep.journal() == [] and "others took over 1 command" in found["warnings"][0] and not sweep.survivors()


def test_an_array_retries_each_failure_once(sweep):
    sweep.write("false")
    sweep.run(status=1)
    assert [result(task(sweep, nth, "--retry-failed"), 1)["commands"][0]["attempts"] for nth in (0, 1)] == [2, 2]


def test_a_worker_on_another_machine_is_dead_only_when_its_heartbeat_is_old(tmp_path, monkeypatch):
    with joining(Journal(tmp_path), "1") as theirs:
        assert theirs.take("abc")
        monkeypatch.setattr(roster, "this_kernel", lambda: "another")
        with joining(Journal(tmp_path), "2") as ours:
            theirs.roster._stopped.set()
            for age_s, is_dead in ((DEAD_AFTER_S - 30, False), (DEAD_AFTER_S + 30, True)):
                os.utime(tmp_path / "workers" / theirs.roster.name, (0, time.time() - age_s))
                assert ours.take("abc") == is_dead
            assert theirs.is_lost("abc") and theirs.end("abc") is None and ours.end("abc")


def test_of_many_workers_that_race_exactly_one_gets_each_command(tmp_path):
    rosters, keys = [Roster(tmp_path, "") for _ in range(8)], [f"{n:012x}" for n in range(300)]

    def race(own):
        return list(filter(Claims(Journal(tmp_path), own).take, keys))

    with ThreadPoolExecutor(8) as pool:
        won = Counter(key for own in pool.map(race, rosters) for key in own)
    for own in rosters:
        own.close()
    assert won == Counter(keys)


def test_gathering_twice_after_a_kill_repeats_no_line(sweep):
    sweep.write("true", "true")
    sweep.run()
    main = (folder := sweep.folder / "sweep.txt.pack") / "journal.jsonl"
    header, first, second = main.read_bytes().splitlines(keepends=True)
    main.write_bytes(header + first)
    (folder / "journal-abc.jsonl").write_bytes(header + first + second + b'{"torn')
    gather(Journal(folder))
    assert main.read_bytes() == header + first + second and not (folder / "journal-abc.jsonl").exists()


def test_a_command_gets_its_gpus_to_itself(tmp_path):
    with closing(Sweep(tmp_path, gpus=5)) as sweep:
        sweep.gpus[1].play("gpt2_train")
        sweep.write(*(f"echo $CUDA_VISIBLE_DEVICES >> given; sleep 0.{n}" for n in range(3, 7)))
        found = sweep.run("--gpus-per-command=2")
        assert set((tmp_path / "given").read_text().split()) == {"GPU-card-0,GPU-card-2", "GPU-card-3,GPU-card-4"}
        assert (found["done"], found["gpus"], found["most_per_gpu"]) == (4, 4, 1) and "GPU-card-1" in found["notes"][0]
        sweep.run("--gpus-per-command=6", status=2)
        assert "has 5 GPUs" in sweep.errors and "--mps" in refusal("pack", sweep.file, "--mps", "--gpus-per-command=2")


@pytest.mark.parametrize(
    ("script", "more", "count", "said"),
    [
        (b"train", {}, 4, ""),
        (b"train", {"SLURM_STEP_ID": "4294967290"}, 4, ""),
        (b"train", {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}, 1, ""),
        (b"train", {"SLURM_STEP_ID": "0"}, 1, "without srun"),
        (b"cd a && srun train", {}, 1, "steps of their own"),
    ],
)
def test_no_node_is_left_out_silently(script, more, count, said):
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "4", **more}
    found, notices = nodes_to_use([Command(1, "a", script)], variables, PackOptions())
    assert found == count and len(notices) == bool(said) and all(said in notice.text for notice in notices)


def test_a_worker_that_was_taken_for_dead_goes_on_with_a_sound_journal(tmp_path):
    def attempt(key):
        known = {"exit_status": 0, "start": datetime.now(UTC), "run_s": 1, "node": "n", "gpu_uuid": "g", "log": ""}
        return Attempt(key=key, command=key, outcome="done", most_neighbours=0, memory_peak_mib=0, busy_pct=0, **known)

    woken, gatherer, bystander = (Journal(tmp_path) for _ in range(3))
    woken.begin("abc")
    woken.add(attempt("first"))
    bystander.refresh()
    gatherer.begin(None)
    gatherer.absorb("abc")
    woken.add(attempt("second, and longer"))
    bystander.refresh()
    for journal in (woken, bystander, Journal(tmp_path)):
        assert (sorted(journal.attempts), journal.damaged_lines) == (["first", "second, and longer"], 0)
