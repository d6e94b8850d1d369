"""A command of fixed work on a stand-in GPU that has the feature SUMS. It slows down when the card is overfull.

usage: work.py NAME [busy=10] [mib=1000] [work=1] [exit=0] [fault=SECONDS] [exclusive=1] [on_term=0]
Each start and end is noted in the file `events`. With `until=FILE`, it works until that exists.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

from gpus import Gpus

TOTAL_MIB = 81_000


def live_clients(gpu):
    return [client for client in gpu.client[: gpu.clients] if Path(f"/proc/{client[0]}").exists()]


def note(event, **more):
    with Path("events").open("a") as file:
        file.write(json.dumps({"name": sys.argv[1], "event": event, "pid": os.getpid(), **more}) + "\n")


def take_place(gpu, options):
    with Path(os.environ["NVML_STANDIN"]).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        others = live_clients(gpu)
        note("start", gpu=gpu.uuid.decode(), beside=len(others), mps=os.environ.get("CUDA_MPS_PIPE_DIRECTORY"))
        if options["exclusive"] and others:
            sys.exit("CUDA error: all CUDA-capable devices are busy or unavailable")
        if options["mib"] + sum(client[1] for client in others) > TOTAL_MIB:
            sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
        taken = {client[0] for client in others}
        at = next(at for at, client in enumerate(gpu.client) if client[0] not in taken)
        gpu.client[at][:] = os.getpid(), int(options["mib"]), 0, int(options["busy"])
        gpu.clients = max(gpu.clients, at + 1)


def main():
    options = {"busy": 10, "mib": 1000, "work": 1, "exit": 0, "fault": None, "exclusive": 0, "on_term": None}
    given = dict(word.split("=") for word in sys.argv[2:])
    until = given.pop("until", None)
    options |= {name: float(value) for name, value in given.items()}
    if options["on_term"] is not None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN if options["on_term"] < 0 else lambda *_: sys.exit(0))
    gpu = next(gpu for gpu in Gpus.of_this_process() if gpu.uuid.decode() == os.environ["CUDA_VISIBLE_DEVICES"])
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "absent"))
    if pipes.exists():
        (pipes / f"client.{os.getpid()}").touch()
    take_place(gpu, options)
    done_s, then = 0, time.monotonic()
    while not Path(until).exists() if until else done_s < options["work"]:
        time.sleep(0.04)
        now, load = time.monotonic(), sum(client[3] for client in live_clients(gpu)) / 100
        done_s, then = done_s + (now - then) * (0.9 / load if load > 1 else 1), now
        if options["fault"] is not None and done_s > options["fault"] and pipes.exists():
            (pipes / "fault").touch()
            sys.exit("it broke")
    note("end", faulted=(pipes / "fault").exists())
    print(f"output of {sys.argv[1]}")
    sys.exit(int(options["exit"]))


if __name__ == "__main__":
    main()
