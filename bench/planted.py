"""A training loop with a planted cause for its GPU's stalls. It drives the GPU through gpu_load.py.

usage: planted.py CAUSE SEED SECONDS [--torch] [--workers N]

The CAUSE `fixed_work` has batches of a fixed size, and prints the time after each quarter of one, to measure its speed.

With --torch it trains a small PyTorch model on the CPU, fed by a DataLoader. Without, it is plain Python of that shape.
The seed sets how long a step and the planted work take. It prints the time at which training begins.
"""

import argparse
import mmap
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
import threading
import time
from collections import deque
from itertools import count

from gpu_load import Cuda

# The function that each plants, and the cause that is right for it on two CPUs.
PLANTED = {
    "slow_transform": ("decode_image", "few_cpus"),
    "few_workers": ("decode_image", "few_workers"),
    "slow_read": ("read_shard", "storage"),
    "serial": ("compute_metrics", "serial"),
    "checkpoint": ("save_checkpoint", "storage"),
    "network": ("exchange_gradients", "communication"),
    "sleep": ("poll_for_work", "sleep"),
    "none": (None, None),
}
PROGRAM, BLOCK = __file__, 4096


def named(summary):
    """The function and the cause that come first, or None for each if no cause is given."""
    first = next(iter(summary["findings"]), {}).get("rule")
    if first not in {cause for _, cause in PLANTED.values()} - {None}:
        return None, None
    return next(place["function"] for place in summary["stalls"]["places"] if place["part"] == "work"), first


def decode_image(seconds):
    end, total = time.thread_time() + seconds, 0
    while time.thread_time() < end:
        total += sum(pixel * pixel for pixel in range(2000))
    return total


def augment():
    for _ in range(4):
        sum(sum(pixel * pixel for pixel in range(2000)) for _ in range(50))
        os.write(1, b"%f\n" % time.monotonic())


def read_shard(path, seconds):
    """Small reads that pass the page cache by."""
    end, file = time.monotonic() + seconds, os.open(path, os.O_RDONLY | os.O_DIRECT)
    with mmap.mmap(-1, 16 * BLOCK) as aligned:
        while time.monotonic() < end:
            os.preadv(file, [aligned], random.randrange(1000) * 16 * BLOCK)
    os.close(file)


def compute_metrics(seconds):
    end, scores = time.thread_time() + seconds, []
    while time.thread_time() < end:
        scores = sorted(random.random() for _ in range(2000))
    return scores


def save_checkpoint(save, state, path, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with open(path, "wb") as file:  # noqa: PTH123
            save(state, file)
            file.flush()
            os.fsync(file.fileno())


def exchange_gradients(connection, seconds):
    connection.sendall(b"%f" % seconds)
    connection.recv(1)


def poll_for_work(seconds):
    time.sleep(seconds)


def answer_slowly(server):
    connection, _ = server.accept()
    while asked := connection.recv(64):
        time.sleep(float(asked))
        connection.sendall(b".")


class Batches:
    def __init__(self, cause, seconds, path):
        self.cause, self.seconds, self.path = cause, seconds, path

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if self.cause == "slow_read":
            read_shard(self.path, self.seconds)
        if self.cause == "fixed_work":
            augment()
        else:
            decode_image(self.seconds if PLANTED[self.cause][0] == "decode_image" else 0.01)
        return [float(index % 7)] * 32


def plain_loader(batches, workers):
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        ahead = deque(pool.apply_async(batches.__getitem__, (index,)) for index in range(2 * workers))
        for index in count():
            ahead.append(pool.apply_async(batches.__getitem__, (index,)))
            yield ahead.popleft().get()


def with_torch(batches, workers):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)

    def learn(batch):
        optimiser.zero_grad()
        model(torch.tensor(batch)).square().backward()
        optimiser.step()

    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)
    return loader, learn, torch.save, {"model": model.state_dict(), "buffer": torch.zeros(4 << 20)}


def train_step(cuda, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        cuda.spin(cuda.sms, 10_000_000)


def main(options, folder):
    seeded, cause = random.Random(options.seed), options.cause
    step_s, stall_s, every = seeded.uniform(0.05, 0.4), seeded.uniform(0.3, 0.9), seeded.randint(2, 6)
    workers = options.workers or (1 if cause == "few_workers" else 2)
    if cause == "slow_read":
        with open(f"{folder}/shard", "wb") as file:  # noqa: PTH123
            file.write(seeded.randbytes(1000 * 16 * BLOCK))
            os.fsync(file.fileno())
    batches = Batches(cause, workers * step_s * seeded.uniform(1.6, 4), f"{folder}/shard")
    loader, learn, save, state = (
        with_torch(batches, workers)
        if options.torch
        else (plain_loader(batches, workers), len, pickle.dump, bytes(16 << 20))
    )
    if cause == "network":
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=answer_slowly, args=(server,), daemon=True).start()
        connection = socket.create_connection(server.getsockname())
    cuda, began = Cuda(), None
    for step, batch in enumerate(loader, 1):
        if not began:
            print(began := time.monotonic(), flush=True)
        learn(batch)
        train_step(cuda, 0.001 if cause == "fixed_work" else step_s)
        if cause == "serial" and not step % every:
            compute_metrics(stall_s)
        if cause == "checkpoint" and not step % (2 * every):
            save_checkpoint(save, state, f"{folder}/checkpoint", stall_s)
        if cause == "network" and not step % every:
            exchange_gradients(connection, stall_s)
        if cause == "sleep" and not step % every:
            poll_for_work(stall_s)
        if time.monotonic() >= began + options.seconds:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cause", choices=[*PLANTED, "fixed_work"])
    parser.add_argument("seed", type=int)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--workers", type=int)
    # Beside the results, since /tmp may be in memory.
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(parser.parse_args(), scratch)
