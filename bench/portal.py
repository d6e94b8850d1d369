"""The portal under load: 5 million generated jobs, 10,000 GPUs, and 50 clients that each ask every 5 s.

usage: python bench/portal.py [--folder DIR] [--seconds N] [--seed N] [--shrink N]

--folder keeps the generated site and the portal's index for the next run. --shrink divides the jobs, for a quick look.
"""

import argparse
import gzip
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import polars as pl
import portal_site
from costs import children_of, cpu_s
from run import verdict
from scale import apart

CLIENTS, OPERATORS, COORDINATORS, EVERY_S, MOST_GIB = 50, 5, 5, 5, 2
# Each kind of request's share, and its target at the 95th percentile. Zooming has none.
MIX = {"Now": (30, 0.5), "lists": (30, 0.5), "a user's page": (15, 0.5), "a job's page": (20, 1.5), "zoom": (5, None)}
LISTS = (
    *["", "offset=50", "state=RUNNING", "state=FAILED&since=60d", "sort=-wasted_gpu_hours", "sort=-wait_s"],
    *["sort=name", "sort=run_s&offset=1000", "q=train-{n}", "q={job}", "finding=long_limit&partition=gpu"],
)
FALLOW = [sys.executable, "-m", "fallow"]


def ask(folder, user, path):
    """The status, and the page."""
    connection = http.client.HTTPConnection("portal", timeout=120)
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(folder / "portal.sock"))
    connection.request("GET", path, headers={"X-Remote-User": user, "Accept-Encoding": "gzip"})
    reply = connection.getresponse()
    body = reply.read()
    connection.close()
    return reply.status, gzip.decompress(body) if reply.getheader("content-encoding") else body


def request_of(nth, chance, jobs):
    """A client is an operator, a coordinator or a user. A job's page is asked for by its owner, or by an operator."""
    (kind,) = chance.choices(list(MIX), [share for share, _ in MIX.values()])
    job = chance.choice([job for job in jobs if job["is_sampled"] or kind != "zoom"])
    is_operator = nth < OPERATORS
    # The first users have the most jobs: user1 has a quarter of them.
    user = f"operator{nth}" if is_operator else f"user{nth - OPERATORS + 1}"
    if kind in ("a job's page", "zoom"):
        zoom = f"/api/jobs/{job['job_id']}/samples?until_ms={1000 * min(job['run_s'], chance.choice([60, 600, 3600]))}"
        return kind, user if is_operator else job["user"], zoom if kind == "zoom" else f"/jobs/{job['job_id']}"
    if kind == "lists":
        return kind, user, "/jobs?" + chance.choice(LISTS).format(n=chance.randrange(5000), job=job["job_id"])
    name, since = job["user"] if is_operator else user, chance.choice(["", "", "7d", "365d"])
    return kind, user, "/" if kind == "Now" else f"/user?name={name}&since={since}"


def load(folder, seed, goes_on):
    """Each kind's seconds. A request's time counts from when it was due, so a slow answer cannot hide the next."""
    jobs, times, began = pl.read_parquet(folder / "detailed").to_dicts(), defaultdict(list), time.monotonic()

    def client(nth):
        chance = random.Random(f"{seed} {nth}")
        due = began + chance.uniform(0, EVERY_S)
        while goes_on(due - began):
            kind, user, path = request_of(nth, chance, jobs)
            time.sleep(max(0, due - time.monotonic()))
            status, page = ask(folder, user, path)
            times[kind if status == 200 else "failed"].append(time.monotonic() - due)
            if status != 200:
                print(status, user, path, page[-300:], flush=True)
            due += EVERY_S

    for thread in (threads := [threading.Thread(target=client, args=[nth]) for nth in range(CLIENTS)]):
        thread.start()
    for thread in threads:
        thread.join()
    return times


def resident_gib(pid):
    """Of the server and its children together. Pages that they share count once."""
    total_kib = 0
    for own in (pid, *children_of(pid)):
        with suppress(OSError, IndexError):
            total_kib += int(Path(f"/proc/{own}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total_kib / 2**20


def report(name, times, peaks):
    print(f"{name}: {sum(map(len, times.values())):,} requests, {len(times['failed'])} failed")
    results = [not times["failed"], max(peaks) < MOST_GIB]
    for kind, (_, target_s) in MIX.items():
        median, high, most = np.percentile(times[kind], [50, 95, 100])
        results += [high <= target_s] if target_s else []
        aim = f"  target {target_s} s: {verdict(results[-1])}" if target_s else ""
        print(
            f"  {kind:<14}{len(times[kind]):5}  median {median:.2f} s, 95th percentile {high:.2f}, most {most:.2f}{aim}"
        )
    print(f"  at most {max(peaks):.2f} GiB  target {MOST_GIB}: {verdict(results[1])}", flush=True)
    peaks.clear()
    return all(results)


def publish_for_ever(store):
    """On a site, this is the nodes' work."""
    os.nice(19)
    while True:
        portal_site.publish_states(store)
        time.sleep(15)


def measure(folder, seconds, seed):
    store, peaks, began = folder / "store", [], time.monotonic()
    coordinators = "".join(f'project{nth} = ["user{20 + nth}"]\n' for nth in range(1, COORDINATORS + 1))
    operators = [f"operator{nth}" for nth in range(OPERATORS)]
    (folder / "settings.toml").write_text(f"[portal]\noperators = {operators}\n[portal.coordinators]\n{coordinators}")
    (folder / "asked").unlink(missing_ok=True)
    variables = os.environ | {"FALLOW_CONFIG": str(folder / "settings.toml"), "PATH": f"{folder}:{os.environ['PATH']}"}
    options = f"--listen={folder}/portal.sock", "--user-header=X-Remote-User", f"--cache={folder}/cache"
    (monitors := get_context("spawn").Process(target=publish_for_ever, args=[store], daemon=True)).start()
    server = subprocess.Popen([*FALLOW, "serve", store, *options], env=variables)

    def watch_memory():
        while server.poll() is None:
            peaks.append(resident_gib(server.pid))
            time.sleep(0.5)

    def wait_for(condition):
        while not condition():
            assert server.poll() is None
            time.sleep(2)

    def job_count():
        with suppress(OSError):
            status, page = ask(folder, "root", "/api/usage?by=qos")
            return sum(row["jobs"] for row in json.loads(page)) if status == 200 else 0

    try:
        threading.Thread(target=watch_memory, daemon=True).start()
        wait_for(job_count)
        count, took_s = job_count(), time.monotonic() - began
        print(f"{count:,} jobs were ready after {took_s:.0f} s, in at most {max(peaks):.2f} GiB", flush=True)
        results, before_s = [max(peaks) < MOST_GIB], cpu_s(server.pid)
        peaks.clear()
        results.append(report("At rest", load(folder, seed, lambda after_s: after_s < seconds), peaks))
        print(f"  the server's own process took {(cpu_s(server.pid) - before_s) / seconds:.0%} of a core")
        importing = subprocess.Popen([*FALLOW, "import", folder / "latest.txt", "--store", store, "--timezone=UTC"])
        times = load(folder, seed + 1, lambda _: importing.poll() is None)
        results.append(importing.wait() == 0 and report("During an import of 60 days", times, peaks))
        imported = time.monotonic()
        (waiting := threading.Thread(target=wait_for, args=[lambda: (job_count() or 0) > count])).start()
        results.append(report("While it is indexed", load(folder, seed + 2, lambda _: waiting.is_alive()), peaks))
        print(f"  {job_count():,} jobs were there {time.monotonic() - imported:.0f} s after the import")
        asked, served_s = (folder / "asked").read_text().count("squeue"), time.monotonic() - began
        print(f"Slurm's queue was asked {asked} times in {served_s:.0f} s")
        return all(results) and asked <= 1 + served_s / 30
    finally:
        server.terminate()
        server.wait()
        monitors.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shrink", type=float, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).absolute()).mkdir(exist_ok=True)
        if not (folder / "detailed").exists():
            apart(portal_site.build, folder, options.shrink)
        # Each run imports the same last week.
        if not (folder / "before").exists():
            shutil.copytree(folder / "store", folder / "before", ignore=shutil.ignore_patterns("nodes"))
        for name in ("jobs", "imports"):
            shutil.rmtree(folder / "store" / name)
        shutil.copytree(folder / "before", folder / "store", dirs_exist_ok=True)
        portal_site.write_slurm(folder)
        return int(not measure(folder, options.seconds, options.seed))


if __name__ == "__main__":
    sys.exit(main())
