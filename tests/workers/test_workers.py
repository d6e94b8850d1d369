"""A real Dask cluster of several processes gives what this machine gives, even if a worker is killed."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import dask
import pytest
from distributed import Client, LocalCluster
from helpers.spread_work import imported, recommended, write_inputs
from helpers.support import FULL, refusal, run_json, seeds

import fallow
from fallow.workers import on_dask
from fallow.workers.opening import open_pool
from fallow.workers.pool import OutOfTimeError

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60, "memory_limit": 0}


@pytest.fixture(scope="module")
def cluster():
    # Workers in another zone and folder show whether anything rests on theirs.
    env = {"TZ": "Asia/Tokyo", "FALLOW_CONFIG": "/nonexistent"}
    # Else the cluster gives up a worker for good if a later test has it down 15 s after an earlier one did.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, LocalCluster(n_workers=2, threads_per_worker=1, env=env, **LOCAL) as found:
        yield found


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@contextmanager
def killing_a_worker(cluster, task, delay_s):
    """Kills one that is at work on such a task."""
    killed, over = [], threading.Event()

    def kill():
        while not (killed or over.wait(0.005)):
            for worker in list(cluster.scheduler.workers.values()):
                if any(state.key.startswith(task) for state in list(worker.processing)):
                    time.sleep(delay_s)
                    os.kill(worker.pid, signal.SIGKILL)
                    killed.append(worker.pid)
                    return

    cluster.wait_for_workers(2, timeout=120)
    (thread := threading.Thread(target=kill)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    assert killed


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_an_import_equals_the_local_one_though_a_worker_is_killed(cluster, inputs, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    with killing_a_worker(cluster, "add_sources", 0.25 - 0.03 * seed):
        spread = imported(run_json, tmp_path / "spread", "--scheduler", cluster.scheduler_address)
    assert spread == imported(run_json, tmp_path / "local")


@pytest.mark.parametrize("command", ["report", "recommend"] if FULL else ["report"])
def test_a_search_equals_the_local_one_though_a_worker_is_killed(cluster, inputs, command, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    with killing_a_worker(cluster, "run_trial", 0.1):
        spread = recommended(run_json, command, tmp_path / "spread", "--scheduler", cluster.scheduler_address)
    assert spread == recommended(run_json, command, tmp_path / "local")


@pytest.mark.parametrize("spread", [False, True])
def test_pools_keep_deadlines_and_pass_errors_on(cluster, spread):
    def nap(step_s, steps, check):
        if steps < 0:
            raise fallow.InputError("no such nap")
        for _ in range(steps):
            time.sleep(step_s)
            check()
        return steps

    def out_of_time(*_):
        raise OutOfTimeError

    with open_pool(fallow.WorkerOptions(cluster.scheduler_address if spread else None)) as pool:
        assert sorted(pool.map(nap, 0, [5, 6, 7], most_threads=2)) == [(0, 5), (1, 6), (2, 7)]
        assert list(pool.map(nap, 0.05, [10**6] * 3, deadline=time.monotonic() + 0.3, most_threads=2)) == []
        assert list(pool.map(out_of_time, 0, [1])) == []
        with pytest.raises(fallow.InputError, match="no such nap"):
            list(pool.map(nap, 0, [1, -1], most_threads=2))


def test_a_result_that_dies_with_the_last_worker_does_not_hang_the_command():
    class Fatal:
        def __reduce__(self):
            os._exit(1)

    def give_up():
        raise fallow.FallowError("no worker is left")

    with LocalCluster(n_workers=0, **LOCAL) as empty:
        words = "worker", empty.scheduler_address, "--no-nanny", "--no-dashboard", "--host=127.0.0.1"
        worker = subprocess.Popen([sys.executable, "-m", "dask", *words], stderr=subprocess.DEVNULL)
        try:
            with Client(empty, set_as_default=False) as client, pytest.raises(fallow.FallowError, match="is left"):
                client.wait_for_workers(1, timeout=120)
                list(on_dask.DaskPool(client, give_up).map(lambda *_: Fatal(), 0, [1]))
        finally:
            worker.kill()
            worker.wait()


def test_a_worker_that_does_not_see_the_store_writes_nothing(cluster, inputs, tmp_path, monkeypatch):
    from fallow.ingest import measurements
    from fallow.store.tickets import Ticket

    @contextmanager
    def elsewhere(store):
        yield Ticket(store / ".import-unseen")

    monkeypatch.setattr(measurements, "issued", elsewhere)
    with pytest.raises(fallow.FallowError, match="a worker cannot see the store"):
        workers = fallow.WorkerOptions(cluster.scheduler_address)
        fallow.import_history(sorted(inputs.glob("*.fallow")), store=tmp_path, workers=workers)
    assert not (tmp_path / "nodes").exists()


def test_what_cannot_work_is_refused(cluster, inputs, tmp_path, monkeypatch):
    command = "import", inputs / "jobs.txt", "--store", tmp_path / "store"
    assert "not both" in refusal(*command, "--scheduler", "tcp://127.0.0.1:1", "--slurm-workers", 2)
    assert "from 1 to" in refusal(*command, "--slurm-workers", 0)
    assert "cannot reach a Dask scheduler" in refusal(*command, "--scheduler", "pigeon://127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(on_dask, "_CONNECT_S", 0.3)
        assert "cannot reach" in refusal(*command, "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.undo()
    monkeypatch.setitem(on_dask._VERSIONS, "fallow", "0.0.1")
    assert "the scheduler has fallow 0.1" in refusal(*command, "--scheduler", cluster.scheduler_address)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs sbatch" in refusal(*command, "--slurm-workers", 1)
    script = "import sys; sys.modules['distributed'] = None; from fallow.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *command, "--slurm-workers", "1"], capture_output=True)
    assert done.returncode == 2 and b"fallow[dask]" in done.stderr
    assert not (tmp_path / "store").exists()


def test_tasks_leave_nothing_on_the_cluster(cluster):
    with Client(cluster, set_as_default=False) as client:
        deadline = time.monotonic() + 30
        while client.who_has() or cluster.scheduler.tasks:
            assert time.monotonic() < deadline
            time.sleep(0.1)
