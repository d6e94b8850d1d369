"""Guests run in the waits, do no harm, and end with the job."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from helpers.launches import EAGER, command, descendants, finished, launch, own_figures, summary, under, until
from helpers.support import FULL, run_json, undocumented

import fallow
from fallow.formats.commands import read_commands
from fallow.mpi.memory import Memory
from fallow.probes.proc_stat import read_all
from fallow.probes.processes import signal_all

# It ignores polite requests, and leaves children in other groups and sessions.
STUBBORN = (
    "trap '' TERM INT HUP; setsid sleep 600 & (timeout 600 sleep 600 &); touch up$FALLOW_RANK; while :; do :; done"
)
RESULTS = "tasks.txt.reclaim/results"


def waiting_for(mpi, name, ending="finish"):
    """Guests run at idle priority. On a loaded machine, a tenth of a second's work can take them half a minute."""
    return launch(mpi, "cases", "until", name, ending, limit_s=400)


def shared_memory():
    segments = {line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()}
    return segments | {path.name for path in Path("/dev/shm").glob("*fallow*")}


def mapped_by(pids):
    """Other tests' jobs have shared memory too. A System V segment's number stands where a file's inode would."""
    rows = [line.split() for pid in pids for line in read_all(f"/proc/{pid}/maps").decode().splitlines()]
    return {row[4] if row[5].startswith("/SYSV") else Path(row[5]).name for row in rows if len(row) > 5}


def named(folder, start):
    return [pid for pid in descendants(folder) if read_all(f"/proc/{pid}/comm").decode().startswith(start)]


def until_ended(tasks):
    """A shell command. A task has ended only when its keeper has written the result."""
    return f"until [ $(ls {RESULTS} | grep -c 'json$') -ge {tasks} ]; do sleep 0.05; done"


def test_a_guest_runs_only_while_its_rank_sleeps(mpi, capfd):
    """The late rank is idle too, but not in MPI."""
    # No multiple of the 5 ms sleep: a message that comes just as one ends seems unannounced, and sets off short naps.
    words = launch(mpi, "cases", "late", "recv", 1, 50, 22500, "until", "up0")
    printed, profile = under("adaptive", words, capfd, guest=": > up$FALLOW_RANK; while :; do :; done")
    waiting_s, late_s = profile.reclaimed.guests["cpu_s"]
    assert late_s < 0.05
    assert 0 < waiting_s <= profile.reclaimed.slept_s + 0.05
    assert profile.reclaimed.slept_pct > 60
    # A few for each wait and one for each 5 ms, where naps would take thousands.
    assert profile.reclaimed.sleeps < 4 * own_figures(printed).steps + profile.reclaimed.slept_s / 0.005


def test_short_waits_are_not_slept_through(capfd):
    _, profile = under("adaptive", launch("openmpi", "cases", "many", 30000), capfd, budget_pct=2)
    assert profile.reclaimed.sleeps < 1500


def test_the_sleep_strategy_naps(mpi, capfd):
    words = launch(mpi, "cases", "late", "wait", 1, 20, 20000)
    printed, profile = under("sleep", words, capfd, nap_s=0.002)
    own = own_figures(printed)
    # A rank that queues for a core takes no naps meanwhile.
    napping_s = own.in_call_s - sum(own.without_core_s)
    assert max(own.steps, napping_s / 0.006) <= profile.reclaimed.sleeps <= profile.reclaimed.slept_s / 0.002
    assert profile.reclaimed.guest_cpu_s is profile.reclaimed.slowdown_pct is None


def test_tasks_are_shared_out_recorded_and_resumed(tmp_path):
    lines = [
        "echo 'a b' $FALLOW_RANKS >> a",
        "# not a task",
        "echo b >> b; exit 3",
        "echo c >> c; kill -SEGV $$",
        f"{until_ended(3)}; [ -e again ] || {{ touch enough; sleep 600; }}",
    ]
    (tmp_path / "tasks.txt").write_text("\r\n".join(lines))
    options = ("--budget-pct", 100, "--tasks", "tasks.txt", "--summary", "summary.json", "--out", "page.html")
    _, err = finished("reclaim", *options, "--record", "kept", "--", *waiting_for("mpich", "enough"))
    assert undocumented(summary(tmp_path)) == set()
    tasks = summary(tmp_path)["reclaimed"]["tasks"]
    expected = [(1, "done", 0), (3, "failed", 3), (4, "failed", -signal.SIGSEGV), (5, "interrupted", -signal.SIGTERM)]
    assert [(task["line"], task["outcome"], task["exit_status"]) for task in tasks] == expected
    assert "Of 4 tasks, in all calls so far: 1 done, 2 failed, 1 interrupted." in err
    assert run_json("mpi", "show", "kept")["reclaimed"]["guest_cpu_s"] is not None

    (tmp_path / "again").touch()
    results = [f"{RESULTS}/{task.key}.json" for task in read_commands(tmp_path / "tasks.txt")]
    for retry, b, due in ((False, "b\n", results[3:]), (True, "b\nb\n", results[1:3])):
        chosen = fallow.ReclaimOptions(tasks="tasks.txt", budget_pct=100, retry_failed=retry)
        (tmp_path / f"began{retry}").touch()
        rewritten = " -a ".join(f"{result} -nt began{retry}" for result in due)
        with (tmp_path / "tasks.txt").open("a") as file:
            file.write(f"\nuntil [ {rewritten} ]; do sleep 0.05; done; touch enough{retry}")
        profile = fallow.reclaim_mpi(waiting_for("mpich", f"enough{retry}"), chosen)
        assert profile.reclaimed.tasks["outcome"][:4].to_list() == ["done", "failed", "failed", "done"]
        assert [(tmp_path / name).read_text() for name in "ab"] == ["a b 2\n", b]


def test_a_rank_that_never_waits_holds_no_task_up(tmp_path):
    (tmp_path / "tasks.txt").write_text("true\n" * 4)
    # A rank takes its own share first, so this is the last that rank 0 gets to.
    last = f"{RESULTS}/{read_commands(tmp_path / 'tasks.txt')[-1].key}.json"
    words = launch("mpich", "cases", "late", "recv", 1, 60, 20000, "until", last)
    record = fallow.MpiOptions(record=tmp_path / "kept")
    profile = fallow.reclaim_mpi(words, fallow.ReclaimOptions(tasks="tasks.txt", **EAGER), record)
    assert profile.reclaimed.tasks["outcome", "rank"].rows() == [("done", 0)] * 4
    # Nor did it take one and give it back.
    assert json.loads(next(tmp_path.glob("kept/launch-*/1.guests")).read_text())["cpu_s"] == 0


def test_guests_that_crash_fork_hang_or_eat_memory_do_no_harm(mpi, tmp_path, capfd):
    eat = f"{sys.executable} -S -c 'import time; kept = b\"x\" * (%d << 20); time.sleep(600)'"
    lines = {
        "kill -KILL 0": "failed",
        eat % 200: "out_of_memory",
        f"for i in 1 2 3; do {eat % 30} & done; wait": "out_of_memory",
        "sh -c 'setsid sleep 600 & sleep 600 &'": "done",
    }
    if FULL:
        threads = "[t.Thread(target=time.sleep, args=[600]).start() for _ in range(600)]"
        script = f"import threading as t, time; t.stack_size(32768); {threads}"
        lines[f"MALLOC_ARENA_MAX=1 {sys.executable} -S -c '{script}'"] = "too_many_processes"
    hanger = f"{until_ended(len(lines))}; touch enough; sleep 600"
    (tmp_path / "tasks.txt").write_text("\n".join([hanger, *lines]))
    _, profile = under("adaptive", waiting_for(mpi, "enough"), capfd, tasks="tasks.txt", guest_memory_mib=80)
    assert profile.reclaimed.tasks["outcome"].to_list() == ["interrupted", *lines.values()]
    assert descendants(tmp_path) == set()


ENDINGS = ("finish", "crash", "abort", "exit", "ctrl-c", "kill launcher", "kill fallow", "kill all but keepers")
QUICK = {"openmpi": ("crash", "ctrl-c", "kill launcher"), "mpich": ("abort", "kill fallow", "kill all but keepers")}


@pytest.mark.parametrize(
    ("mpi", "ending"), [(mpi, ending) for mpi, few in QUICK.items() for ending in (ENDINGS if FULL else few)]
)
def test_nothing_is_left_however_the_job_ends(mpi, ending, tmp_path):
    words = waiting_for(mpi, "end", ending)
    # Without `timeout`, so that signals reach the launcher itself. `communicate` has the limit.
    process = command(
        "reclaim", "--budget-pct", 100, "--guest", STUBBORN, "--summary", "summary.json", "--", *words[3:]
    )
    try:
        until(lambda: len(list(tmp_path.glob("up?"))) == 2)
        ranks = named(tmp_path, "cases.")
        (launcher,) = named(tmp_path, "mpirun.")
        assert len(ranks) == 2
        used = shared_memory() & mapped_by(ranks)
        assert used
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        victims = {"kill launcher": [launcher], "kill fallow": [process.pid]}
        for pid in (victims | {"kill all but keepers": [process.pid, launcher, *ranks]}).get(ending, []):
            os.kill(pid, signal.SIGKILL)
        if ending == "kill fallow":
            # The program goes on without its guests.
            until(
                lambda: (
                    not any(b"FALLOW_MPI_GUEST" in read_all(f"/proc/{pid}/environ") for pid in descendants(tmp_path))
                )
            )
            assert sorted(named(tmp_path, "cases.")) == sorted(ranks)
        if ending not in ("ctrl-c", "kill launcher"):
            (tmp_path / "end").touch()
        process.communicate(timeout=60)
        until(lambda: not descendants(tmp_path))
    finally:
        signal_all(descendants(tmp_path), signal.SIGKILL)
    until(lambda: not shared_memory() & used)
    expected = {"finish": 0, "abort": 7, "kill launcher": -signal.SIGKILL}
    if ending in expected:
        assert process.returncode in (expected[ending], 128 - expected[ending])
    if "fallow" not in ending and "all" not in ending:
        assert summary(tmp_path)["complete"] == (ending == "finish")


def test_the_tightest_control_group_sets_the_free_memory(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 8388608 kB",
        "proc/self/cgroup": "0::/job/step",
        "cgroup/job/memory.max": str(3 << 30),
        "cgroup/job/memory.stat": f"anon {1 << 30}\nfile {1 << 30}",
        "cgroup/job/step/memory.max": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Memory(f"{tmp_path}/proc", f"{tmp_path}/cgroup").free_mib() == 2048
    assert Memory(f"{tmp_path}/proc", f"{tmp_path}/none").free_mib() == 8192
