"""`fallow pack` against the stand-in NVML and MPS."""

import csv
import gzip
import json
import os
import re
import signal
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from helpers.monitors import until
from helpers.standin.gpus import CRASH, HANG, HOPPER, HOST_PIDS, NO_MEMORY
from helpers.support import FULL, refusal, undocumented
from helpers.sweeps import Sweep, work
from msgspec import structs

from fallow import InputError
from fallow.formats.commands import read_commands
from fallow.model.samples.devices import Device
from fallow.monitor.sampling.messages import Found
from fallow.pack.failures import blame_on_neighbours
from fallow.pack.gpu_sampler import allowed_devices
from fallow.pack.journal import Journal
from fallow.sharing.pairs import read_pairs

SETTING_UP = (b"LR=0.1  # rate", b"A=1 B='2 3'", b"export C=1; unset D", b"cd a && source b", b"OUT=$(date +%F x)/runs")


@pytest.fixture
def sweep(tmp_path):
    with closing(Sweep(tmp_path)) as found:
        yield found


def outcomes(sweep, name):
    return [attempt["outcome"] for attempt in sweep.journal() if f"work.py {name} " in attempt["command"]]


@pytest.mark.parametrize("features", [HOPPER, HOPPER | HOST_PIDS], ids=["on a host", "in a container"])
def test_light_commands_share_a_card_as_far_as_its_memory_goes(tmp_path, features):
    with closing(Sweep(tmp_path, features=features)) as sweep:
        sweep.write(*(work(f"n{n}", mib=12_000, until="go") for n in range(7)))
        process = sweep.start("--format=json", "--summary=all.json")
        sweep.wait_for("n4")
        (tmp_path / "go").touch()
        result = sweep.finish(process)
    assert (result["done"], result["reruns"], result["most_per_gpu"], result["gpus"]) == (7, 0, 5, 1)
    first = result["commands"][0]
    assert (first["memory_peak_mib"], first["exit_status"]) == (pytest.approx(12_000, rel=0.01), 0)
    assert first["busy_pct"] == pytest.approx(10, abs=4)
    assert (tmp_path / first["log"]).read_text() == "output of n0\n"
    assert 0 < result["in_turn_s"] < sum(command["run_s"] for command in result["commands"])
    assert json.loads((tmp_path / "all.json").read_text()) == result and not undocumented(result)


def test_heavy_commands_get_a_card_each_of_those_that_are_free_and_visible(tmp_path):
    with closing(Sweep(tmp_path, gpus=4)) as sweep:
        sweep.gpus[2].play("gpt2_train")
        sweep.write(*(work(f"n{n}", busy=98, work=1.2) for n in range(4)))
        text = sweep.finish(sweep.start(CUDA_VISIBLE_DEVICES="1,2,GPU-card-3"))
    assert {(event["gpu"], event["beside"]) for event in sweep.events("start")} == {
        ("GPU-card-1", 0),
        ("GPU-card-3", 0),
    }
    assert "4 commands: 4 done." in text and "no time was saved" in text and "GPU-card-2" in sweep.errors


def test_a_command_that_runs_out_of_memory_beside_others_is_rerun_alone(sweep):
    small = [work("small", mib=20_000, until="go"), work("broken", work=0, exit=3)]
    sweep.write(*small, work("large", mib=70_000, work=0) + " | cat", work("huge", mib=90_000))
    process = sweep.start("--format=json")
    sweep.wait_for("huge")
    (sweep.folder / "go").touch()
    result = sweep.finish(process, status=1)
    assert [(c["exit_status"], c["attempts"]) for c in result["commands"]] == [(0, 1), (3, 1), (0, 2), (1, 2)]
    assert outcomes(sweep, "large") == ["crowded", "done"]
    assert re.fullmatch(
        r"(?s).*out of memory.*run again.*large\n", (sweep.folder / result["commands"][2]["log"]).read_text()
    )


def test_a_card_in_exclusive_mode_runs_one_at_a_time(sweep):
    sweep.write(work("a", until="go"), *(work(name, exclusive=1, work=0) for name in "bc"))
    process = sweep.start("--format=json")
    until(lambda: "b" in sweep.names("start") and sweep.journal())
    (sweep.folder / "go").touch()
    result = sweep.finish(process)
    assert (result["done"], result["reruns"]) == (3, 1) and "exclusive mode" in result["warnings"][0]


def test_failed_commands_stop_nothing_and_run_again_only_when_asked(sweep):
    sweep.write("no-such-program", "kill -SEGV $$", "test -e mended", "yes '=1+1' \x1b[31m | head -1 >> ran")
    assert [c["exit_status"] for c in sweep.run(status=1)["commands"]] == [127, 139, 1, 0]
    (sweep.folder / "mended").touch()
    sweep.write("echo new >> ran", *sweep.file.read_text().splitlines())
    text = sweep.finish(sweep.start(), status=1)
    assert "5 commands: 2 done, 3 failed. 4 had finished before." in text and "\x1b" not in text
    rows = list(csv.DictReader(sweep.finish(sweep.start("--retry-failed", "--format=csv"), status=1).splitlines()))
    assert [(row["exit_status"], row["attempts"]) for row in rows][2:] == [("139", "2"), ("0", "2"), ("0", "1")]
    assert len((sweep.folder / "ran").read_text().splitlines()) == 2


@pytest.mark.parametrize("way", ["ctrl-c", "time limit", "kill -9", *["hang-up", "warning"] * FULL])
def test_an_interruption_leaves_nothing_running_and_the_sweep_resumes(sweep, way):
    escapes = "setsid -f sleep 600; " * (way != "ctrl-c")
    sweep.write(work("a", work=0), escapes + work("b", until="go"), work("c", until="go", on_term=0))
    process = sweep.start("--mps", "--format=json", SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES="0")
    sweep.wait_for("b", "c")
    until(sweep.journal)
    numbers = {"ctrl-c": signal.SIGINT, "kill -9": signal.SIGKILL, "hang-up": signal.SIGHUP, "warning": signal.SIGUSR1}
    number = numbers.get(way, signal.SIGTERM)
    # Slurm signals each process of the job itself, and may come to pack last.
    for pid in set(sweep.survivors()) - {process.pid} if way == "time limit" else ():
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    time.sleep(0.15)
    process.send_signal(number)
    if way == "kill -9":
        process.communicate()
        until(lambda: not sweep.survivors())
    else:
        result = sweep.finish(process, -number)
        assert (result["done"], result["unfinished"], result["signal"]) == (1, 2, number.name)
        assert outcomes(sweep, "c") == ["interrupted"]
    if way == "ctrl-c":
        pids = [event["pid"] for event in sweep.events("start") if event["name"] != "a"]
        assert all(f"terminate {pid} alive" in sweep.mps_log() for pid in pids) and sweep.mps_log().endswith("quit\n")
    (sweep.folder / "go").touch()
    assert sweep.run()["done"] == 3 and sorted(sweep.names("end")) == ["a", "b", "c"]


def test_a_second_ctrl_c_kills_what_ignores_the_first_and_a_second_sweep_is_refused(sweep):
    sweep.write("trap '' INT; " + work("a", until="never"))
    process = sweep.start()
    sweep.wait_for("a")
    second = sweep.start()
    assert "another `fallow pack` is at work" in second.communicate()[1] and second.returncode == 2
    until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert [(attempt["outcome"], attempt["exit_status"]) for attempt in sweep.journal()] == [("interrupted", 137)]
    until(lambda: not sweep.survivors())


def test_after_an_mps_fault_the_server_restarts_and_the_neighbours_run_again(sweep):
    sweep.write(work("a", until="go"), work("b", until="go"), work("faulty", fault=0))
    process = sweep.start("--mps", "--format=json")
    until(lambda: sweep.names("start").count("a") == 2)
    (sweep.folder / "go").touch()
    result = sweep.finish(process, status=1)
    # A fault that is seen before its cause has ended takes one more round to pin down.
    ends = [(found[0], found[-1]) for name in ("a", "b", "faulty") for found in [outcomes(sweep, name)]]
    assert ends == [("mps_fault", "done"), ("mps_fault", "done"), ("mps_fault", "failed")]
    assert 2 <= result["mps_restarts"] == sweep.mps_log().count("daemon") - 1
    assert not any(event["faulted"] for event in sweep.events("end"))
    (pipes,) = {event["mps"] for event in sweep.events("start")}
    assert not Path(pipes).exists()


def test_a_gpu_whose_memory_is_the_hosts_is_refused_with_that_cause(tmp_path):
    with closing(Sweep(tmp_path, features=HOPPER | NO_MEMORY)) as sweep:
        sweep.write("touch ran")
        sweep.finish(sweep.start(), status=2)
    assert "how much memory" in sweep.errors and not (tmp_path / "ran").exists()


def test_a_card_that_other_work_has_left_is_used(tmp_path):
    with closing(Sweep(tmp_path, gpus=2)) as sweep:
        sweep.gpus[1].play("gpt2_train")
        sweep.write(*(work(name, busy=98, until="go") for name in "ab"))
        process = sweep.start("--format=json", SLURM_SHARDS_ON_NODE="1")
        sweep.wait_for("a")
        sweep.gpus[1].play("empty")
        sweep.wait_for("b")
        (tmp_path / "go").touch()
        result = sweep.finish(process)
    assert [command["gpu_uuid"] for command in result["commands"]] == ["GPU-card-0", "GPU-card-1"]
    assert result["gpus"] == 2 and "has shards" in result["warnings"][0]


def test_ctrl_c_is_heard_while_the_driver_hangs(sweep):
    sweep.gpus[0].fail(HANG, once=True)
    sweep.write("true")
    process = sweep.start()
    until(lambda: not sweep.gpus[0].fault)
    process.send_signal(signal.SIGINT)
    sweep.finish(process, status=1)
    assert "stopped while waiting for the GPU driver" in sweep.errors


def test_a_crash_of_the_sampler_harms_no_command(sweep):
    sweep.write(work("a", until="go"), work("b", until="go"))
    process = sweep.start("--format=json")
    sweep.wait_for("a")
    sweep.gpus[0].fail(CRASH, once=True)
    sweep.wait_for("b")
    (sweep.folder / "go").touch()
    assert sweep.finish(process)["done"] == 2 and not sweep.gpus[0].fault


def test_what_cannot_start_says_why_and_runs_nothing(sweep):
    sweep.write(work("a"))
    sweep.run("--mps", status=1, MPS_STANDIN_BROKEN="1")
    assert "the MPS server did not start" in sweep.errors
    sweep.run("--mps", status=2, PATH="/usr/bin:/bin")
    assert "--mps needs nvidia-cuda-mps-control" in sweep.errors
    sweep.gpus.state.gpus = 0
    sweep.run("--logs=elsewhere", status=2)
    assert "pack needs an NVIDIA GPU" in sweep.errors and not (sweep.folder / "elsewhere").exists()
    assert not sweep.events("start")


def test_calibrate_measures_pairs_that_the_model_then_reads(sweep):
    sweep.write(work("a", busy=95, work=2.5), work("b", busy=95, work=2.5), *[work("c", work=2.5)] * FULL)
    (sweep.folder / "pairs.csv").write_text("method,a,b,a_busy_pct,b_busy_pct,a_speed,b_speed\nmps,x,y,1,1,1,1\n")
    result = sweep.run(first=["calibrate"])
    old, heavy, *_ = read_pairs(sweep.folder / "pairs.csv")
    assert (old.a, heavy.method, heavy.gpu_model) == ("x", "time-slicing", "Stand-in H100")
    assert (heavy.a_speed, heavy.b_speed) == pytest.approx((0.9 / 1.9,) * 2, abs=0.1)
    assert heavy.a_busy_pct == pytest.approx(95, abs=12) and not undocumented(result)


@pytest.mark.parametrize(
    ("letter", "name"),
    [("\u00a0", "no-break space"), (" \u2013", "en dash"), (" -\u2013", "en dash"), (" x=\u2018", "quotation mark")],
)
def test_what_a_web_page_puts_for_a_space_or_a_hyphen_is_named(letter, name, tmp_path):
    (tmp_path / "file").write_text(f"echo 'a{letter}b'\necho 'a{letter}b'; train{letter}lr=1\n")
    with pytest.raises(InputError, match=f"line 2.*{name}.*after .*train"):
        read_commands(tmp_path / "file")


def test_a_file_as_people_save_it_gives_the_same_commands(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return [(command.key, command.script) for command in read_commands(tmp_path / "file")]

    clean = b"a 1\nb 'x # y' && c\na 1\n"
    assert len(set(read(clean))) == 3
    script = b"#!/bin/bash\n\n# it's \\\n  a 1 &\nb 'x # y' \\\n&& c& # it's the best\n\ta 1  \nwait"
    for saved in (clean.replace(b"\n", b"\r\n"), clean.decode().encode("utf-16"), gzip.compress(clean), script):
        assert read(saved) == read(b"\xef\xbb\xbf" + clean) == read(clean)
    for line in (
        b"cd x && A=1 run caf\xe9",
        b"a 'b & c' d\\& &>e 2>&1 |& f # g & h",
        b"a & b; wait",
        b". ./run.sh 0.1",
    ):
        assert read(line)[0][1] == line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\n# nothing\n", "has no commands"),
        (b"\x7fELF\0\0", "is not text"),
        (b"a\ncd runs\n", "line 2: each line has a shell of its own"),
        *((line, "line 1: each line has a shell of its own") for line in SETTING_UP),
        (b"cat >a <<END\nb\nEND\n", "goes on over lines"),
        (b"for n in 1 2; do\n a $n\ndone\n", "line 1: 'for n in 1 2; do' goes on over lines"),
        (b"CUDA_VISIBLE_DEVICES=1 a\n", "pack chooses its GPU"),
        (b"train & sleep 1\n", "what the command starts with &"),
        (b"a" * 200_000, "longer than 128 KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    assert message in refusal("pack", tmp_path / "file")


def test_only_gpus_that_were_given_are_used():
    def allowed(models="aa", **variables):
        devices = tuple(Device(f"GPU-{n}x", n, model) for n, model in enumerate(models))
        return [device.index for device in allowed_devices(Found(devices, {}), variables)]

    assert allowed() == allowed(SLURM_JOB_ID="1", SLURM_GPUS_ON_NODE="2") == [0, 1]
    assert allowed("ab", CUDA_VISIBLE_DEVICES="GPU-1") == allowed(CUDA_VISIBLE_DEVICES="1") == [1]
    assert allowed("aaa", CUDA_VISIBLE_DEVICES="2,-1,0") == [2]
    for models, variables, message in (
        ("aa", {"SLURM_JOB_ID": "1"}, "job 1 has no GPU"),
        ("aa", {"CUDA_VISIBLE_DEVICES": ""}, "names no GPU"),
        ("aa", {"CUDA_VISIBLE_DEVICES": "-1"}, "names no GPU"),
        ("aa", {"CUDA_VISIBLE_DEVICES": "-1,0"}, "names no GPU"),
        ("ab", {"CUDA_VISIBLE_DEVICES": "0"}, "the GPUs here differ"),
    ):
        with pytest.raises(InputError, match=message):
            allowed(models, **variables)


def test_a_failure_is_put_down_to_memory_wherever_that_cannot_be_ruled_out():
    def blame(script=b"a", status=1, output=b"ValueError: no room in zoom", full=False, neighbours=0.3):
        return blame_on_neighbours(script, status, output, used=1 if full else 0.5, neighbours=neighbours)

    assert blame() is blame(b"a >log") is blame(b"a 2>&1 | tee log") is blame(b"a &>log", neighbours=0.05) is None
    hidden = [blame(script) for script in (b"a 2>err", b"a &>log", b"a > log 2>&1", b"a 2>> err")]
    said = [blame(output=text) for text in (b"CUDA_ERROR_OUT_OF_MEMORY", b"RESOURCE_EXHAUSTED: ", b"std::bad_alloc")]
    assert blame(status=0, output=b"no OOM", full=True) is None
    assert {*hidden, *said, blame(status=0, output=b"CUDA out of memory."), blame(status=137), blame(full=True)} == {
        "crowded"
    }


def test_a_journal_of_the_first_format_opens_though_its_end_is_torn(tmp_path):
    kept = (Path(__file__).parents[1] / "data/format-1/journal.jsonl").read_bytes()
    (tmp_path / "journal.jsonl").write_bytes(kept + b'{"key":"ab')
    (journal := Journal(tmp_path)).begin(None)
    assert [[a.outcome for a in attempts] for attempts in journal.attempts.values()] == [["done"], ["failed"]]
    journal.add(structs.replace(next(iter(journal.attempts.values()))[0], turn=2))
    journal = Journal(tmp_path)
    assert (sum(map(len, journal.attempts.values())), journal.damaged_lines) == (3, 1)
    (tmp_path / "file").write_text("true\nfalse\n")
    assert [command.key for command in read_commands(tmp_path / "file")] == list(journal.attempts)
    (tmp_path / "journal.jsonl").write_text('{"format_version":2}\n')
    with pytest.raises(InputError, match="from a newer Fallow"):
        Journal(tmp_path)
