"""`fallow watch`, around real commands."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers.monitors import FALLOW, JOB, until
from helpers.standin import gpus as standin
from helpers.standin.gpus import Gpus, recording, rows_of, steady_mean
from helpers.standin.segments import as_bytes, header, job, ns, recorded, ticks
from helpers.support import CAPTURES, FULL, refusal, run_json, undocumented

import fallow
from fallow.model.samples.devices import Device
from fallow.model.samples.records import Began, Client, Ended, HostUse
from fallow.monitor.watch.census import CommandCensus
from fallow.probes.processes import Proc
from fallow.report.job.profile import sparkline
from fallow.report.job.watched import watched_summary

COUNTS_SIGNALS = """
import os, signal, sys, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: seen.append(signal.Signals(number).name))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.7)
print(*seen, flush=True)
sys.exit(5)
"""


@pytest.fixture
def gpus(tmp_path):
    return Gpus(tmp_path / "n", "empty", "empty", "gpt2_train")


@pytest.fixture
def watch(gpus, tmp_path):
    def start(*arguments, variables=(), inside=(), **options):
        command = [*inside, *FALLOW, "watch", "--summary", "summary.json", *map(str, arguments)]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen(command, env=gpus.environment | dict(variables), cwd=tmp_path, **streams)

    start.summary = lambda: json.loads((tmp_path / "summary.json").read_text())
    return start


def test_it_reports_the_commands_gpus_and_nobody_elses(watch, gpus, tmp_path):
    gpus[2].run(os.getpid())
    process = watch("--record", "run.fallow", "--", *JOB, 7, "1:one_block")
    shown = process.communicate()[1].decode()
    summary = watch.summary()
    (gpu,) = summary["gpus"]
    assert (gpu["gpu_uuid"], gpu["shared_pct"], summary["gpus_in_sight"]) == ("GPU-n-1", 0, 3)
    assert gpu["sm_active_pct"] == pytest.approx(0.7, abs=0.2) and gpu["busy_pct"] > 80
    assert summary["gpu_hours"] == pytest.approx(summary["run_s"] / 3600, rel=0.01)
    assert "few_sms" in [finding["rule"] for finding in summary["findings"]]
    assert "Busy, but almost no SMs work" in shown and "███" in shown and not undocumented(summary)
    assert fallow.summarise_recording(tmp_path / "run.fallow").gpus.to_dicts() == summary["gpus"]
    imports = [run_json("import", tmp_path / "run.fallow", "--store", tmp_path / "store") for _ in range(2)]
    assert imports[0]["samples_new"] == imports[1]["samples_read"] > 50 and imports[1]["samples_new"] == 0


def test_a_named_gpu_counts_though_it_is_never_touched_and_a_shared_one_is_marked(watch, gpus):
    gpus[2].run(os.getpid(), 25_000)
    process = watch("--", *JOB, 2.5, 2, variables={"CUDA_VISIBLE_DEVICES": "0,GPU-n-2,-1,1"})
    assert b"Others also used 1 GPU" in process.communicate()[1]
    found = [(gpu["gpu_index"], gpu["shared_pct"], gpu["memory_peak_mib"]) for gpu in watch.summary()["gpus"]]
    assert found == [(0, 0, 0), (2, 100, 1000)]


def test_in_a_container_a_new_process_with_the_hosts_id_is_the_commands(watch, gpus):
    if os.geteuid():
        pytest.skip("making a container needs root: sudo make test")
    gpus[2].run(5_000_001)
    process = watch("--", "sh", "-c", "echo; sleep 2.5", inside=["unshare", "--pid", "--fork", "--mount-proc"])
    process.stdout.readline()
    gpus[0].run(5_000_002)
    process.communicate()
    assert [gpu["gpu_index"] for gpu in watch.summary()["gpus"]] == [0]


def test_a_process_that_proc_hides_is_somebody_elses(tmp_path, monkeypatch):
    monkeypatch.setattr("fallow.monitor.watch.census.in_container", lambda: False)
    monkeypatch.setattr("fallow.monitor.watch.family.Proc", lambda: Proc(tmp_path))
    census = CommandCensus({}, None)
    census.follow(os.getpid(), 0)
    assert list(census.survey([Device("GPU-0", 0)], [Client("GPU-0", 1, 100)]).claims) == [("GPU-0", "others")]


def test_it_runs_with_its_streams_closed(watch, tmp_path):
    process = watch(
        "--", "sh", "-c", "ls /proc/$$/fd > open; exit 3", inside=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"]
    )
    process.communicate()
    assert (
        process.returncode == watch.summary()["exit_status"] == 3 and "2" not in (tmp_path / "open").read_text().split()
    )


def test_with_no_gpu_it_says_so_and_reports_cpu_and_memory(watch, gpus):
    gpus.state.init_status = 9
    work = "import time; held = b'x' * (200 << 20)\nwhile time.process_time() < 1: pass"
    shown = watch("--", "sh", "-c", f'{sys.executable} -c "{work}"; true').communicate()[1].decode()
    summary = watch.summary()
    assert "No GPU was found" in shown and summary["gpus"] == [] and summary["sm_active_pct"] is None
    assert summary["cpu_time_s"] == pytest.approx(1.1, abs=0.2) and 200 < summary["host_memory_peak_mib"] < 230


def test_pages_that_forked_workers_share_count_once(watch):
    watch("--", sys.executable, CAPTURES / "files/forked_loader.py").communicate()
    assert 400 < watch.summary()["host_memory_peak_mib"] < 470


def test_the_command_gets_what_it_would_get_unwrapped(watch, gpus, tmp_path):
    """Streams, other open files, the environment, and which signals are blocked and ignored."""
    (tmp_path / "fallow.py").write_text("")
    (script := tmp_path / "no interpreter line").write_text(
        'cat; echo "$@"; env | sort; grep -E "SigBlk|SigIgn" /proc/self/status | cut -c1-7,18-; '
        "ls /proc/self/fd; echo own >&2; exit 3"
    )
    script.chmod(0o755)
    environment = gpus.variables | {"PATH": os.environ["PATH"], "LANG": "C", "ODD": os.fsdecode(b"a=\xff")}

    def outcome(*command):
        with script.open() as other:
            done = subprocess.run(
                ["nohup", *command, "--out", os.fsdecode(b"\xe9")],
                input=b"\x00\xffin\n", env=environment, cwd=tmp_path, capture_output=True, pass_fds=[other.fileno()],
            )  # fmt: skip
        return done.returncode, done.stdout, done.stderr

    assert outcome(Path(sys.executable).with_name("fallow"), "watch", "--quiet", script) == outcome(script)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"] if FULL else ["SIGUSR1"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the wrapper", "to the group"])
def test_a_signal_arrives_exactly_once(name, send, watch):
    process = watch("--", sys.executable, "-c", COUNTS_SIGNALS, start_new_session=True)
    process.stdout.readline()
    send(process.pid, signal.Signals[name])
    assert process.communicate()[0].decode().split() == [name]
    assert process.returncode == watch.summary()["exit_status"] == 5 and not watch.summary()["warnings"]


def test_the_command_keeps_the_terminal_and_gets_one_ctrl_c(watch):
    keys, terminal = pty.openpty()
    command = ["--", "sh", "-c", 'read line </dev/tty; exec "$0" -c "$1"', sys.executable, COUNTS_SIGNALS]
    process = watch(
        *command, stdin=terminal, start_new_session=True, preexec_fn=lambda: os.close(os.open(os.ttyname(0), os.O_RDWR))
    )
    os.write(keys, b"typed\n")
    process.stdout.readline()
    os.write(keys, b"\x03")
    assert process.communicate()[0].split() == [b"SIGINT"]
    os.close(keys), os.close(terminal)


def test_death_by_a_signal_is_passed_on(watch):
    process = watch("--", "sh", "-c", "kill -TERM $$")
    assert b"Ended by SIGTERM" in process.communicate()[1] and process.returncode == -signal.SIGTERM
    assert (watch.summary()["exit_status"], watch.summary()["signal"]) == (143, "SIGTERM")


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_run_has_a_shells_status(program, status, watch):
    process = watch("--", program)
    assert f"cannot run {program}".encode() in process.communicate()[1] and process.returncode == status


def test_an_output_that_cannot_be_written_is_refused_before_the_command_runs(tmp_path):
    assert "does not exist" in refusal("watch", "--out", tmp_path / "absent/page.html", "--", "touch", tmp_path / "ran")
    assert "two outputs" in refusal(
        "watch", "--out", tmp_path / "a", "--record", tmp_path / "a", "--", "touch", tmp_path / "ran"
    )
    (tmp_path / "train.py").write_text("precious")
    assert "would destroy it" in refusal("watch", "--record", tmp_path / "train.py", "--", "touch", tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", [standin.HANG, standin.CRASH] if FULL else [standin.CRASH])
def test_a_failing_sampler_never_harms_the_command(fault, watch, gpus):
    process = watch("--", "sh", "-c", "echo; sleep 2.5; echo done; exit 4", variables={"CUDA_VISIBLE_DEVICES": "0"})
    process.stdout.readline()
    gpus[0].fail(fault)
    assert process.communicate()[0] == b"done\n" and process.returncode == 4
    assert "is missing" in watch.summary()["warnings"][0] and watch.summary()["findings"] == []


def test_it_samples_on_a_python_without_memfd_create(watch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.memfd_create\n")
    watch("--", *JOB, 1.5, 2, variables={"PYTHONPATH": str(tmp_path)}).communicate()
    assert [gpu["gpu_uuid"] for gpu in watch.summary()["gpus"]] == ["GPU-n-2"]


def test_an_earlier_recording_is_kept(watch, tmp_path):
    earlier = shutil.copy(CAPTURES / "format-1/watch.fallow", tmp_path / "run.fallow").read_bytes()
    assert "run-1.fallow" in watch("--record", "run.fallow", "--", "true").communicate()[1].decode()
    assert (tmp_path / "run-1.fallow").read_bytes() == earlier != (tmp_path / "run.fallow").read_bytes()


def test_a_recording_that_cannot_be_written_never_harms_the_command(watch):
    process = watch(
        "--", "sh", "-c", "echo done; exit 4", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    )
    output, errors = process.communicate()
    assert (output, process.returncode) == (b"done\n", 4) and b"warning" in errors and b"Traceback" not in errors


def test_kill_9_leaves_the_command_running_and_the_recording_readable(watch, tmp_path):
    process = watch(
        "--record",
        "run.fallow",
        "--",
        "sh",
        "-c",
        "echo; sleep 3.5; echo done",
        variables={"CUDA_VISIBLE_DEVICES": "2"},
    )
    process.stdout.readline()
    until(lambda: fallow.summarise_recording(tmp_path / "run.fallow").gpu_hours)
    process.kill()
    assert process.communicate()[0] == b"done\n"
    with pytest.MonkeyPatch.context() as later:
        later.setattr("fallow.formats.samples.takes.GROWING_S", 0)
        watched = fallow.summarise_recording(tmp_path / "run.fallow")
        assert run_json("job", tmp_path / "run.fallow")["state"] == "FAILED"
    assert watched.exit_status is None and watched.sm_active_pct > 60 and "stops before" in watched.notices[0].text


def test_the_python_function_returns_the_summary(gpus, monkeypatch):
    for name, value in gpus.variables.items():
        monkeypatch.setenv(name, value)
    watched = fallow.watch_command([*JOB, "2.5", "2"])
    assert watched.exit_status == 0 and watched.gpus["gpu_index"].to_list() == [2]


def summary_of(tmp_path, *series, extra=()):
    """Of a command with a GPU for each list of readings."""
    times = [n / 10 for n in range(1, len(series[0]) + 1)]
    records = (
        Began(("train",), ns(0)),
        *job(1, 0, gpus=range(len(series))),
        *extra,
        ticks(times, list(zip(*series, strict=True))),
    )
    (tmp_path / "run").write_bytes(as_bytes(header(len(series)), *records, Ended(ns(times[-1]), 0, 1, None)))
    return fallow.summarise_recording(tmp_path / "run")


def played(workload, seconds=12):
    rows = rows_of(workload)
    return [recorded(recording()[rows[n % len(rows)]]) for n in range(seconds * 10)]


@pytest.mark.parametrize(
    ("workload", "rules"),
    [
        ("empty", ["never_used"]),
        ("one_block", ["few_sms"]),
        ("idle_holder", ["idle_memory"]),
        ("mlp_small", ["would_share"]),
        ("gpt2_decode", ["would_share"]),
        ("gpt2_train", []),
        ("stencil", []),
        ("exchange", ["communication_stall"]),
    ],
)
def test_findings_on_the_recorded_workloads(workload, rules, tmp_path):
    watched = summary_of(tmp_path, played(workload))
    assert [finding.rule for finding in watched.findings] == rules
    assert watched.sm_active_pct == pytest.approx(steady_mean(workload, "sm_active_pct"), abs=0.5, rel=0.05)
    assert all(0 < finding.gpu_hours <= watched.gpu_hours * 1.0001 for finding in watched.findings)


def test_findings_are_ranked_by_hours(tmp_path):
    working = played("empty", 60) + played("gpt2_train", 100) + played("empty", 40)
    watched = summary_of(tmp_path, working, played("empty", 200))
    found = [(finding.rule, round(finding.gpu_hours * 3600)) for finding in watched.findings]
    assert found == [("unused_gpus", 200), ("idle_head", 120), ("idle_tail", 80)]


@pytest.mark.parametrize(
    ("readings", "extra"),
    [(played("empty", 3), ()), (played("empty", 10) + [{}] * 100, ()), (played("one_block"), job(2, 0))],
    ids=["too short", "half missing", "shared"],
)
def test_too_little_data_gives_no_finding(readings, extra, tmp_path):
    watched = summary_of(tmp_path, readings, extra=extra)
    assert watched.findings == () and "Not enough data" in watched_summary(watched)


def test_nothing_is_said_of_the_whole_job_while_one_gpu_cannot_be_judged(tmp_path):
    watched = summary_of(tmp_path, played("stencil"), played("empty"), extra=job(2, 0, gpus=[0]))
    assert watched.findings == () and "not enough data on 1 GPU" in watched_summary(watched)


def test_a_driver_that_hangs_from_the_start_is_named(watch, gpus):
    gpus[0].fail(standin.HANG)
    process = watch("--", "sh", "-c", "exit 4")
    assert b"the GPU driver never answered" in process.communicate()[1] and process.returncode == 4


def test_a_reading_of_no_length_is_left_out_of_the_curves(tmp_path):
    uses = [HostUse("1@0", ns(start), ns(end), end - start, 50) for start, end in ((0, 1), (1, 2), (2, 2))]
    assert "CPU         ███" in watched_summary(summary_of(tmp_path, played("stencil", 3), extra=uses))


def test_busy_time_is_never_passed_off_as_sm_activity(tmp_path):
    watched = summary_of(tmp_path, [{"busy_pct": 98, "memory_used_mib": 500}] * 100)
    assert (watched.sm_active_pct, watched.busy_pct, watched.findings) == (None, 98, ())
    assert "SM activity" not in watched_summary(watched) and "not measured" in watched.notices[0].text


def test_a_sparkline_tells_missing_from_zero():
    values = pl.Series([0, 5, 50, None, 100])
    assert sparkline(pl.Series(range(5)), values, 5, 100, 10) == "▁▁▂▂▅▅  ██"
