"""`watch` on real programs whose GPU waits. Load can change a cause, so analysis/test_stalls.py has the exact ones."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from helpers.monitors import FALLOW, until
from helpers.standin import gpus as standin
from helpers.standin.gpus import Gpus
from helpers.support import FULL, ROOT, refusal, run, run_json, undocumented
from planted import PLANTED, PROGRAM, named

import fallow

# Other work on the machine takes CPU time from the program, and that is then a true cause too.
ALSO = {"few_workers": "few_cpus", "slow_transform": "few_workers", "slow_read": "few_cpus"}
IN_A_BLOCK = """
import fallow, json, sys
from planted import Batches, Cuda, plain_loader, train_step

cuda = Cuda()
with fallow.watch(record="block.fallow") as run:
    with run.phase("warm <up>"):
        train_step(cuda, 1.5)
    for step, batch in zip(range(10), plain_loader(Batches("few_workers", 0.6, None), 1)):
        with run.phase("step"):
            train_step(cuda, 0.2)
    assert "polars" not in sys.modules and "still recording" in repr(run)
print(run)
open("cell.html", "w").write(run._repr_html_())
run.write_page("page.html")
"""


@pytest.fixture
def start(tmp_path):
    gpus, started = Gpus(tmp_path / "n"), []
    gpus.add("empty", standin.HOPPER | standin.SUMS | standin.KERNELS)
    path = os.pathsep.join(filter(None, [str(ROOT / "bench"), os.environ.get("PYTHONPATH")]))

    def start(*command, **variables):
        environment = gpus.environment | {"PYTHONPATH": path} | variables
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(list(map(str, command)), env=environment, cwd=tmp_path, start_new_session=True, **streams)
        )
        return started[-1]

    def watch(*arguments, **variables):
        process = start(*FALLOW, "watch", "--summary=summary.json", *arguments, **variables)
        start.shown = " ".join(process.communicate()[1].split())
        assert process.returncode == 0, start.shown
        return json.loads((tmp_path / "summary.json").read_text())

    start.watch, start.gpus = watch, gpus
    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture(scope="module")
def only_descendants(tmp_path_factory):
    library = tmp_path_factory.mktemp("tracing") / "descendants.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, standin.HERE / "descendants.c"], check=True)
    return {"LD_PRELOAD": str(library)}


def planted(kind, seconds=7, seed=1):
    return sys.executable, PROGRAM, kind, seed, seconds


@pytest.mark.parametrize("kind", PLANTED if FULL else ["checkpoint", "network", "none"])
def test_the_planted_function_and_cause_come_first(kind, start):
    summary, (function, cause) = start.watch("--", *planted(kind)), PLANTED[kind]
    assert named(summary) in ((function, cause), (function, ALSO.get(kind, cause))), start.shown
    assert not undocumented(summary)


def test_where_only_descendants_may_be_traced(start, only_descendants, tmp_path, browser):
    arguments = "--record=run.fallow", "--out=run.html", "--", *planted("slow_transform")
    summary = start.watch(*arguments, **only_descendants)
    assert re.search(r"\d+% of the GPU's idle time is in `decode_image`, planted.py:\d+, in 2 workers", start.shown)
    assert "would_share" not in str(summary["findings"]) and summary["stalls"]["no_stacks"] is None
    assert run_json("job", tmp_path / "run.fallow")["stalls"] == summary["stalls"]
    page = browser.new_page()
    page.goto((tmp_path / "run.html").as_uri())
    assert "decode_image" in page.inner_text("#timeline + #places")
    run("import", tmp_path / "run.fallow", "--store", tmp_path / "store")
    stored = [pl.read_parquet(path).write_csv() for path in (tmp_path / "store").rglob("*.parquet")]
    assert "GPU-n-0" in str(stored) and "decode_image" not in str(stored) and "planted" not in str(stored)
    assert (tmp_path / "run.fallow").stat().st_mode & 0o007 == 0


def test_where_tracing_is_not_allowed_it_says_so_and_does_the_rest(start, only_descendants):
    program = start(*planted("serial", 600))
    assert program.stdout.readline()
    summary = start.watch("--pid", program.pid, "--for=7s", **only_descendants)
    assert summary["stalls"]["no_stacks"] == "not_allowed" and "does not let Fallow read" in start.shown
    assert named(summary) == (None, "serial") and program.poll() is None


@pytest.mark.full
def test_without_stacks_none_is_recorded(start, tmp_path):
    summary = start.watch("--no-stacks", "--record=run.fallow", "--", *planted("serial"))
    recorded = subprocess.check_output(["zcat", tmp_path / "run.fallow"])
    assert named(summary) == (None, "serial") and b"planted" in recorded and b"compute_metrics" not in recorded


@pytest.mark.full
def test_a_program_that_is_not_python(start, tmp_path):
    (tmp_path / "solver.c").write_text(
        textwrap.dedent("""
        #include <time.h>
        int main(void) {
            unsigned long cycles = 10000000, *arguments = &cycles;
            cuInit(0), cuDevicePrimaryCtxRetain(0, 0);
            for (time_t end = time(0) + 8; time(0) < end;) {
                for (int n = 0; n < 60; n++) cuLaunchKernel(0, 132, 1, 1, 1, 1, 1, 0, 0L, &arguments, 0L);
                for (clock_t until = clock() + CLOCKS_PER_SEC / 2; clock() < until;) {}
            }
        }""")
    )
    cuda = Path(start.gpus.variables["LD_LIBRARY_PATH"], "libcuda.so.1")
    subprocess.run(["cc", "-w", "-o", "solver", "solver.c", cuda], cwd=tmp_path, check=True)
    summary = start.watch("--", "sh", "-c", "./solver; true")
    assert named(summary) == (None, "serial") and "in the main thread of solver" in start.shown
    assert "The program is not Python" in start.shown


def test_attaching_ends_at_ctrl_c_and_leaves_the_process_alone(start, tmp_path):
    program = start(*planted("sleep", 600))
    assert program.stdout.readline()
    watching = start(*FALLOW, "watch", "--pid", program.pid, "--record=run.fallow", "--summary=last.json")
    until((tmp_path / "run.fallow").exists)
    following = start(*FALLOW, "watch", "--follow=run.fallow", "--summary=growing.json")

    def summary_with_a_cause():
        assert following.poll() is None, following.communicate()
        shown = (tmp_path / "growing.json").exists() and json.loads((tmp_path / "growing.json").read_text())
        return shown and named(shown) == PLANTED["sleep"] and shown

    growing = until(summary_with_a_cause, 120)
    assert growing["is_running"] and not growing["warnings"] and growing["end"] is None
    assert run_json("job", tmp_path / "run.fallow")["state"] == "RUNNING"
    assert run_json("import", tmp_path / "run.fallow", "--store", tmp_path / "store")["samples_new"] > 10
    watching.send_signal(signal.SIGINT)
    assert watching.wait(60) == following.wait(120) == 0 and program.poll() is None
    last = json.loads((tmp_path / "last.json").read_text())
    assert last == json.loads((tmp_path / "growing.json").read_text()) and not last["is_running"]
    assert named(last) == PLANTED["sleep"] and last["exit_status"] is None and last["gpus"][0]["shared_pct"] == 0
    assert last["cpu_cores"] < 0.5 and last["command"][1:3] == [PROGRAM, "sleep"]
    assert "--time" not in run_json("job", tmp_path / "run.fallow")["sbatch"]


def test_a_recording_is_followed_from_before_its_first_byte(start, tmp_path, monkeypatch):
    start.watch("--record=whole.fallow", "--", "true")
    whole, growing = (tmp_path / "whole.fallow").read_bytes(), tmp_path / "growing.fallow"
    # Each write of the recorder ends with zlib's mark for a flush.
    sizes = iter([*(flush.end() for flush in re.finditer(b"\0\0\xff\xff", whole)), len(whole)])
    began_ns = int(fallow.summarise_recording(tmp_path / "whole.fallow").start.timestamp()) * 10**9
    monkeypatch.setattr("fallow.formats.samples.takes.time", Mock(time_ns=lambda: began_ns))
    monkeypatch.setattr("fallow.api.watch.time", clock := Mock(wraps=time))
    clock.sleep = lambda _: growing.write_bytes(whole[: next(sizes)])
    growing.touch()
    *early, last = fallow.follow_recording(growing)
    assert {(shown.is_running, shown.command, shown.gpus_in_sight) for shown in early} == {(True, ("true",), 1)}
    assert last.exit_status == 0 and not last.is_running


@pytest.mark.full
def test_attaching_ends_with_the_process_and_counts_only_the_time_since():
    burn = "import time\nwhile time.process_time() < 1: pass\nprint(flush=True)\ntime.sleep(4)"
    with subprocess.Popen([sys.executable, "-c", burn], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        watched = fallow.watch_process(program.pid)
    assert watched.is_attached and watched.run_s < 30 and (watched.cpu_time_s or 0) < 0.2


def test_what_cannot_be_watched_is_refused(tmp_path):
    assert "no process 4194999" in refusal("watch", "--pid=4194999") and "no process 0" in refusal("watch", "--pid=0")
    assert "a command, or --pid" in refusal("watch", "--pid=1", "--", "true") and "a command" in refusal("watch")
    assert "--for needs --pid" in refusal("watch", "--for=1s", "--", "true")
    assert all("--for" in refusal("watch", "--pid", os.getpid(), "--for", text) for text in ("abc", "0s"))
    (tmp_path / "notes").write_text("text")
    (tmp_path / "empty").touch()
    os.utime(tmp_path / "empty", (0, 0))
    assert all("not a recording" in refusal("watch", "--follow", tmp_path / name) for name in ("notes", "empty"))


def test_a_block_of_the_program_itself(start, only_descendants, tmp_path):
    (tmp_path / "train.py").write_text(IN_A_BLOCK)
    shown, errors = start(sys.executable, "train.py", **only_descendants).communicate()
    assert "is in `decode_image`" in " ".join(shown.split()) and not errors, errors
    warm, step = fallow.summarise_recording(tmp_path / "block.fallow").phases.to_dicts()
    assert (warm["name"], warm["count"], step["count"]) == ("warm <up>", 1, 10)
    assert warm["run_s"] >= 1.5 and step["run_s"] >= 2 and warm["sm_active_pct"] > 40
    for name in ("cell.html", "page.html"):
        assert "warm &lt;up&gt;" in (text := (tmp_path / name).read_text()) and "<code>decode_image</code>" in text


def test_an_error_in_the_block_passes_and_the_recorder_is_gone():
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before = children.read_text()
    with pytest.raises(ZeroDivisionError), fallow.watch() as block, block.phase("broken"):
        with pytest.raises(fallow.FallowError, match="before the block"):
            block.write_page("never.html")
        raise ZeroDivisionError
    assert block.result.phases["name"].to_list() == ["broken"] and children.read_text() == before
    with pytest.raises(fallow.InputError, match="has ended"), block.phase("late"):
        pass


def test_one_core_of_sixteen(start):
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "16"}
    (finding,) = start.watch("--", "sleep", "5.1", **job)["findings"]
    assert finding["rule"] == "idle_cores" and "of its 16 CPUs" in start.shown and "of core time" in start.shown
