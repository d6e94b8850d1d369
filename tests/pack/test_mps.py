"""MPS, with NVIDIA's real control program. Its server cannot run without a GPU, so a stand-in takes its place."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

from helpers.monitors import until
from helpers.standin.gpus import HERE
from helpers.support import made
from helpers.sweeps import Sweep

from fallow.pack.mps import CONTROL, MpsServer


def server_with(folders, logs, monkeypatch, **variables):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return closing(MpsServer("GPU-none", logs, os.environb))


def real_folders():
    return made("mps") / "root/usr/bin", made("mps") / "root/usr/sbin"


def test_a_server_that_cannot_open_its_gpu_stops_the_sweep_before_any_command(tmp_path):
    with closing(Sweep(tmp_path)) as sweep:
        sweep.write("touch ran")
        path = os.pathsep.join([*map(str, real_folders()), os.environ["PATH"]])
        sweep.finish(sweep.start("--mps", PATH=path), status=1)
    assert "the MPS server did not start" in sweep.errors and not (tmp_path / "ran").exists()


def test_the_stand_in_answers_as_the_real_program_does(tmp_path, monkeypatch):
    """Errors come on standard output, with status 0, and no server exists until one is asked for."""

    def transcript(folder):
        (logs := tmp_path / folder.parent.name).mkdir()
        with server_with([folder], logs, monkeypatch) as server:
            variables = os.environb | server.variables | {b"CUDA_MPS_LOG_DIRECTORY": bytes(logs)}

            def ask(order):
                done = subprocess.run(
                    [CONTROL], input=f"{order}\n", env=variables, capture_output=True, text=True, check=False
                )
                return done.returncode, done.stdout.strip()

            before = ask("get_server_list")
            with subprocess.Popen([CONTROL, "-f"], env=variables, stdout=subprocess.DEVNULL) as daemon:
                until(lambda: ask("get_server_list")[0] == 0)
                orders = ("get_server_list", "get_client_list 5", "terminate_client 5 6", "no_such_order")
                answers = [before, *map(ask, orders)]
                ask("quit")
                daemon.wait(20)
        return answers

    assert transcript(real_folders()[0]) == transcript(HERE / "bin")


def test_a_client_that_could_not_be_stopped_is_a_fault(tmp_path, monkeypatch):
    with server_with([HERE / "bin"], tmp_path, monkeypatch, MPS_STANDIN_STUBBORN="999") as server:
        server.start()
        Path(os.fsdecode(server.variables[b"CUDA_MPS_PIPE_DIRECTORY"]), f"client.{os.getpid()}").touch()
        assert not server.has_faulted()
        server.end_clients(None)
        assert server.has_faulted()


def test_a_server_that_has_gone_is_a_fault_though_its_daemon_answers(tmp_path, monkeypatch):
    with server_with([HERE / "bin"], tmp_path, monkeypatch) as server:
        server.start()
        assert not server.has_faulted()
        Path(os.fsdecode(server.variables[b"CUDA_MPS_PIPE_DIRECTORY"]), "started").unlink()
        assert server.has_faulted()
