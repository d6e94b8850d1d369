"""Causes of stalls and verdicts on busy GPUs, from recordings that are written by hand."""

import itertools
from collections import namedtuple

import msgspec
import numpy as np
import polars as pl
import pytest
from helpers.standin.gpus import recording, rows_of
from helpers.standin.segments import as_bytes, header, job, ns, recorded, ticks
from helpers.support import run, run_json, undocumented

from fallow.analysis.stalls.idleness import Idleness, Moment, stretch_of
from fallow.model.samples.devices import Health
from fallow.model.samples.records import Began, Checkup, Client, Clients, Ended, Frame, HostUse, Member, Threads
from fallow.model.samples.threads import PACKED, State

SECONDS, DRIVER = 60, 100
LIBRARY, TORCH = "/env/lib/python3.11/", "/env/lib/python3.11/site-packages/torch/"
LOOP = ("main", "/home/train.py", 20)
STEP = [LOOP, ("train_step", "/home/train.py", 9)]
NEXT = [LOOP, ("__next__", TORCH + "utils/data/dataloader.py", 700)]
GET = [*NEXT, ("get", LIBRARY + "multiprocessing/queues.py", 113), ("select", LIBRARY + "selectors.py", 415)]
FORKED = [
    *NEXT,
    ("_bootstrap", LIBRARY + "multiprocessing/process.py", 314),
    ("_worker_loop", TORCH + "utils/data/_utils/worker.py", 350),
]
DECODE = [
    ("__getitem__", "/home/data.py", 30),
    ("decode_jpeg", "/home/data.py", 88),
    ("load", LIBRARY + "site-packages/PIL/ImageFile.py", 3),
]
T = namedtuple(
    "T", "state stack pid tid queued written_kib cores kernel read_kib", defaults=(DRIVER, None, 0, 0, None, 0, 0)
)
STEPPING, GETTING = T(State.RUNNING, STEP), T(State.WAITING, GET)
BUSY, IDLE = (
    {"sm_active_pct": 80, "busy_pct": 99, "memory_used_mib": 900},
    {"sm_active_pct": 0, "busy_pct": 0, "memory_used_mib": 900},
)


def workers(count, state=State.RUNNING, stack=DECODE, **more):
    return [T(state, [*FORKED, *stack], DRIVER + 1 + nth, **more) for nth in range(count)]


def own(name, state, *inside, **more):
    return T(state, [LOOP, (name, "/home/train.py", 50), *inside], **more)


@pytest.fixture
def study(tmp_path):
    def study(moment, cpus=16, parents=(), clients=(DRIVER,), more=(), cores=1, weight=lambda nth: 1):
        """`moment` gives the GPU's reading and the threads, for each tenth of a second."""
        numbers, frames, samples, readings, pids = {}, [], [], [], set()

        def number(stack):
            caller = 0
            for frame in stack:
                if (caller, frame) not in numbers:
                    numbers[caller, frame] = len(numbers) + 1
                    frames.append(Frame(len(numbers), caller, *frame))
                caller = numbers[caller, frame]
            return caller

        for nth in range(10 * SECONDS):
            reading, threads = moment(nth)
            readings.append([reading])
            rows = []
            for t in threads:
                used = round(1e5 * (1 - t.queued)) * (t.state == State.RUNNING)
                whole = used if t.cores is None else round(1e5 * t.cores)
                rows.append(
                    PACKED.pack(
                        t.pid,
                        t.tid or t.pid,
                        t.state,
                        number(t.stack),
                        used,
                        round(1e5 * t.queued),
                        round(used * t.kernel),
                        t.read_kib,
                        t.written_kib,
                        whole,
                    )
                )
                pids.add(t.pid)
            samples += [Threads(ns(nth / 10 + 0.05), 100_000, cpus, b"".join(rows), weight(nth))] if weight(nth) else []
        holder, holding = job(7, 0)
        records = [
            *(msgspec.structs.replace(header(), source="watch"), holder, holding),
            Began(("python", "train.py"), ns(0), cpus=cpus, node_cpus=32),
            Clients(ns(1), tuple(Client("GPU-0", pid, 900, holder.key) for pid in clients)),
            HostUse(holder.key, ns(0), ns(SECONDS), cores * SECONDS, 2000),
            *(Member(pid, dict(parents).get(pid, 1 if pid == DRIVER else DRIVER), "python") for pid in pids),
            *(*frames, *samples, *more, ticks([(nth + 1) / 10 for nth in range(len(readings))], readings)),
            Ended(ns(SECONDS), 0, cores * SECONDS, None),
        ]
        study.path.write_bytes(as_bytes(*records))
        return run_json("job", study.path)

    study.path = tmp_path / "run.fallow"
    return study


def stalling(*in_stalls, between=(STEPPING,), always=(), idle=6):
    """The GPU works, and then stands idle for `idle` tenths of each second."""
    return lambda nth: (IDLE, [*in_stalls, *always]) if nth % 10 >= 10 - idle else (BUSY, [*between, *always])


def rules(found):
    return [finding["rule"] for finding in found["findings"]]


HEARTBEAT = T(State.SLEEPING, [("beat", "/home/log.py", 4)], tid=DRIVER + 50)
CASES = {
    "workers fill the CPUs": (stalling(GETTING, always=workers(4)), 4, "few_cpus", "decode_jpeg", "--cpus-per-task=11"),
    "workers queue for CPUs": (
        stalling(GETTING, always=workers(8, queued=0.75)),
        2,
        "few_cpus",
        "decode_jpeg",
        "--cpus-per-task=6",
    ),
    "two workers on 16 CPUs": (
        stalling(GETTING, always=workers(2)),
        16,
        "few_workers",
        "decode_jpeg",
        "--cpus-per-task=16",
    ),
    "no workers": (stalling(T(State.RUNNING, [*NEXT, *DECODE])), 2, "few_workers", "decode_jpeg", "--cpus-per-task=4"),
    "workers wait for a disk": (
        stalling(GETTING, always=workers(4, State.STORAGE)),
        4,
        "storage",
        "decode_jpeg",
        "caches files",
    ),
    "small reads in the kernel": (
        stalling(GETTING, always=workers(4, kernel=0.8, read_kib=900)),
        4,
        "storage",
        "decode_jpeg",
        "files",
    ),
    "decoding from a fast disk": (
        stalling(GETTING, always=workers(4, kernel=0.1, read_kib=9000)),
        4,
        "few_cpus",
        "decode_jpeg",
        "was 4",
    ),
    "workers sleep": (
        stalling(GETTING, always=[*workers(1, State.SLEEPING), HEARTBEAT]),
        4,
        "sleep",
        "decode_jpeg",
        "a sleep",
    ),
    "workers download": (
        stalling(GETTING, always=workers(2, State.WAITING, [DECODE[0], ("readinto", LIBRARY + "socket.py", 706)])),
        *(4, "communication", "__getitem__", "the network"),
    ),
    "workers read a pipe": (
        stalling(GETTING, always=workers(2, State.READING_PIPE)),
        4,
        "communication",
        "decode_jpeg",
        "network",
    ),
    "a serial section": (
        stalling(own("evaluate", State.RUNNING), always=workers(2)),
        16,
        "serial",
        "evaluate",
        "one thread",
    ),
    "serial on a busy machine": (
        stalling(own("evaluate", State.RUNNING, queued=0.6)),
        2,
        "serial",
        "evaluate",
        "one thread",
    ),
    "threads fill the CPUs": (
        stalling(own("resize", State.RUNNING, cores=4)),
        4,
        "few_cpus",
        "resize",
        "--cpus-per-task=11",
    ),
    "a write to the page cache": (
        stalling(own("save", State.RUNNING, written_kib=50_000)),
        4,
        "storage",
        "save",
        "write faster",
    ),
    "torch.save": (
        stalling(own("keep", State.RUNNING, ("_save", TORCH + "serialization.py", 1))),
        4,
        "storage",
        "keep",
        "write",
    ),
    "an all-reduce": (
        stalling(
            own("sync", State.WAITING, ("all_reduce", TORCH + "distributed/distributed_c10d.py", 1)), always=workers(2)
        ),
        *(4, "communication", "sync", "network"),
    ),
    "an installed program": (
        stalling(
            T(State.RUNNING, [("<module>", "/env/bin/tune", 8), ("score", LIBRARY + "site-packages/tune/a.py", 2)])
        ),
        2,
        "serial",
        "score",
        "one thread",
    ),
    "work in torch.distributed": (
        stalling(own("shard", State.RUNNING, ("wrap", TORCH + "distributed/tensor/_api.py", 1))),
        2,
        "serial",
        "shard",
        "one thread",
    ),
    "a library's own loader": (stalling(GETTING, always=workers(4, stack=DECODE[2:])), 4, "few_cpus", "load", "was 4"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_cause_comes_first_with_its_function_and_header(name, study):
    moment, cpus, cause, function, in_header = CASES[name]
    found = study(moment, cpus, cores=cpus / 2)
    first, place = found["findings"][0], found["stalls"]["places"][0]
    assert (first["rule"], place["cause"], place["function"], place["share_pct"]) == (cause, cause, function, 100)
    assert first["gpu_hours"] * 3600 == pytest.approx(0.6 * SECONDS, abs=2) and in_header in found["sbatch"]
    assert rules(found) == [cause, "starved"] and found["findings"][1]["remedy"] == first["remedy"]
    assert found["verdict"] is None and not undocumented(found)


def test_the_sentence_names_the_share_the_line_and_the_workers(study):
    def moment(nth):
        in_stall = [GETTING, *workers(4)] if nth % 10 > 4 else [own("log_images", State.RUNNING)]
        return (BUSY, [STEPPING, *workers(4)]) if nth % 10 < 3 else (IDLE, in_stall)

    found = study(moment, 4)
    assert found["findings"][0]["evidence"].startswith(
        "71% of the GPU's idle time is in `decode_jpeg`, data.py:88, in 4 loader workers."
    )
    first, second = found["stalls"]["places"][:2]
    assert (first["inside"], first["callers"]) == ("load, PIL/ImageFile.py:3", "__getitem__, data.py:30")
    assert (second["function"], second["in_stalls_pct"], second["between_stalls_pct"]) == (
        "log_images",
        pytest.approx(29, abs=1),
        0,
    )
    assert rules(found)[:2] == ["few_cpus", "serial"] and found["stalls"]["idle_pct"] == pytest.approx(70, abs=2)


def test_stalls_shorter_than_a_sample_are_found_by_the_wait_for_input(study):
    found = study(
        lambda nth: ({"sm_active_pct": 20, "busy_pct": 25}, [STEPPING if nth % 4 == 0 else GETTING, *workers(2)])
    )
    assert rules(found) == ["few_workers"] and found["findings"][0]["gpu_hours"] * 3600 == pytest.approx(45, abs=1)


def test_a_wait_for_input_costs_no_more_than_the_gpu_was_idle(study):
    assert rules(study(lambda nth: (BUSY, [GETTING if nth % 2 else STEPPING, *workers(2)]), cpus=2)) == []


def test_the_start_and_the_end_of_a_healthy_run_are_no_cause(study):
    found = study(
        lambda nth: (BUSY, [STEPPING]) if 320 <= nth < 580 or nth == 20 else (IDLE, [own("load_data", State.RUNNING)]),
        cpus=2,
    )
    assert not {"serial", "starved"} & {*rules(found)} and found["stalls"]["idle_pct"] < 2
    assert {(place["part"], place["function"]) for place in found["stalls"]["places"] if place["part"] != "gaps"} == {
        ("start", "load_data"),
        ("end", "load_data"),
    }


def test_a_sleep_that_is_as_common_while_the_gpu_works_is_no_cause(study):
    found = study(stalling(asleep := own("poll", State.SLEEPING), between=[asleep]))
    assert rules(found) == ["starved"] and found["stalls"]["places"][0]["cause"] is None


def test_a_gpu_that_copies_is_not_idle(study):
    found = study(lambda nth: (BUSY | {"sm_active_pct": 80 * (nth % 10 < 5)}, [STEPPING]), cpus=2)
    assert "serial" not in rules(found) and found["stalls"]["idle_pct"] < 2


def test_late_readings_of_busy_time_do_not_blame_the_step(study):
    def moment(nth):
        return {"busy_pct": 99 * ((nth - 2) % 10 < 5)}, [STEPPING if nth % 10 < 5 else own("evaluate", State.RUNNING)]

    assert [(p["function"], p["share_pct"] > 95) for p in study(moment)["stalls"]["places"] if p["part"] == "work"] == [
        ("evaluate", True)
    ]


def test_in_a_container_the_launcher_is_not_blamed(study):
    launcher = T(State.SLEEPING, [("_invoke_run", TORCH + "distributed/elastic/agent/server/api.py", 1)], 50)
    found = study(stalling(GETTING, always=[launcher, *workers(2)]), parents={50: 1, DRIVER: 50}, clients=[9_000_000])
    assert rules(found)[0] == "few_workers"


def test_thinned_samples_count_by_their_weight(study):
    def moment(nth):
        return stalling(own("early" if nth < 200 else "late", State.RUNNING))(nth)

    found = study(moment, weight=lambda nth: 1 if nth < 200 else 4 * (nth // 10 % 4 == 0))
    assert [(p["function"], round(p["share_pct"], -1)) for p in found["stalls"]["places"][:2]] == [
        ("late", 70),
        ("early", 30),
    ]


def test_a_small_cause_silences_nothing(study):
    found = study(
        lambda nth: (IDLE, [own("save", State.STORAGE)]) if nth % 100 in range(50, 55) else (BUSY, [STEPPING])
    )
    assert rules(found)[0] == "storage" and "idle_cores" in rules(found) and not found["stalls"]["header"]


def test_no_more_cpus_are_asked_for_than_the_node_has(study):
    assert "--cpus-per-task=32" in study(stalling(GETTING, always=workers(24)), 24)["sbatch"]
    assert "no more CPUs" in study(stalling(GETTING, always=workers(32)), 32)["findings"][0]["remedy"]


def test_names_in_stacks_stay_text(study, tmp_path):
    study(stalling(T(State.RUNNING, [("<img src=x>\x1b[2J", '/a/"><script>.py', 1)])))
    shown = run("job", study.path, "--out", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert "<img src=x>" in shown and "\x1b" not in shown and "<img src=x>" not in page and '"><script>.py' not in page


@pytest.mark.parametrize(
    ("workload", "bound_by", "tensor_cores_unused"),
    [
        ("stencil", "memory_bandwidth", False),
        ("resnet50_large", "compute", False),
        ("gpt2_train", "both", False),
        ("nbody_small", "both", True),
        *((name, "launches", False) for name in ("mlp_small", "resnet18_small", "gpt2_decode")),
        *((name, None, False) for name in ("resnet50_starved", "one_block", "idle_holder", "exchange")),
    ],
)
def test_verdicts_on_the_recorded_workloads(workload, bound_by, tensor_cores_unused, study):
    rows = itertools.cycle(rows_of(workload))
    found = study(lambda nth: (recorded(recording()[next(rows)]), []), cpus=2)
    assert ((found["verdict"] or {}).get("bound_by"), "no_tensor_cores" in rules(found)) == (
        bound_by,
        tensor_cores_unused,
    )
    assert "Findings\n  None" not in run("job", study.path).stdout and not undocumented(found)


def test_a_throttled_gpu(study):
    checkups = [Checkup(ns(at), {"GPU-0": Health(1200, 90, ("thermal",) * (at > 30))}) for at in range(1, SECONDS, 5)]
    (finding,) = study(lambda nth: (BUSY, [STEPPING]), cpus=2, more=checkups)["findings"]
    assert finding["rule"] == "throttled" and "by heat" in finding["evidence"] and "1,200 MHz" in finding["evidence"]


def test_a_serial_job_may_give_up_its_cpus_but_one_with_few_workers_may_not(study):
    serial, fed = (study(stalling(*threads)) for threads in ([own("evaluate", State.RUNNING)], [GETTING, *workers(1)]))
    assert rules(serial) == ["serial", "starved", "idle_cores"] and "--cpus-per-task=2 " in serial["sbatch"]
    assert rules(fed) == ["few_workers", "starved"] and "--cpus-per-task=16 " in fed["sbatch"]


def test_idle_time_across_a_long_runs_stretches():
    def stretch(nth, *levels):
        times = [10_000 * nth + 100 * at for at in range(1, 101)]
        activity = [float(level) for level in levels for _ in range(100 // len(levels))]
        return stretch_of(
            pl.DataFrame({"time": times, "interval_ms": 100, "sm_active_pct": activity, "busy_pct": activity})
        )

    idleness = Idleness(
        [stretch(nth, *levels) for nth, levels in enumerate([[0], [0, 90, 90, 0], [0], [0, 90], [90, 0], [0]])]
    )
    assert [idleness.seconds[moment] for moment in (Moment.START, Moment.STALL, Moment.END)] == pytest.approx(
        [12.5, 17.5, 15]
    )
    assert idleness.at(np.array([5000, 15_000, 19_000, 25_000, 31_000, 55_000, 70_000])).tolist() == [
        *(Moment.START, Moment.WORK, Moment.STALL, Moment.STALL, Moment.STALL, Moment.END, Moment.UNKNOWN)
    ]


def test_workers_that_start_anew_are_not_too_few(study):
    importing = [("spawn_main", LIBRARY + "multiprocessing/spawn.py", 1), ("<module>", "/home/train.py", 1)]
    found = study(stalling(GETTING, T(State.RUNNING, importing, DRIVER + 1)))
    assert rules(found)[0] == "worker_start" and "persistent_workers" in found["findings"][0]["remedy"]


def test_a_threads_queue_is_not_filled_by_a_busy_child(study):
    waiting = own("next_item", State.WAITING, ("get", LIBRARY + "queue.py", 1), ("wait", LIBRARY + "threading.py", 1))
    found = study(stalling(waiting, always=[T(State.SLEEPING, [("fetch", "/home/train.py", 4)], tid=150), *workers(1)]))
    assert (rules(found)[0], found["stalls"]["places"][0]["function"]) == ("sleep", "fetch")


def test_another_program_is_shown_at_the_line_that_waits_for_it(study):
    found = study(stalling(own("unpack", State.WAITING), T(State.RUNNING, [], 300)), more=[Member(300, DRIVER, "gzip")])
    assert "is in `unpack`, train.py:50, in the program gzip." in found["findings"][0]["evidence"]


def test_gaps_that_cannot_be_placed_are_told_as_such(study):
    found = study(
        lambda nth: ({"sm_active_pct": 30, "busy_pct": 33}, [own("log", State.RUNNING) if nth % 3 else STEPPING]), 2
    )
    assert found["verdict"]["bound_by"] == "host" and found["stalls"]["unplaced_pct"] == 67
    assert [(p["part"], p["function"], round(p["share_pct"])) for p in found["stalls"]["places"]] == [
        ("gaps", "log", 67),
        ("gaps", "train_step", 33),
    ]
    assert "in gaps too short to" in run("job", study.path).stdout
