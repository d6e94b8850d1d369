"""A real `fallow serve`, a real MUNGE, and a small site for them."""

import os
import pwd
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import numpy as np
import pytest

from fallow import ClusterOptions, import_history
from fallow.slurm.munge import _payload
from helpers.monitors import FALLOW, until
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, T0, sacct_row, write_sacct

# Users that every Debian has, so that MUNGE can vouch for them.
ANN, BOB, COORDINATOR, OPERATOR = "games", "uucp", "backup", "root"
MARKUP = "<img/src=x/onerror=document.title='ran'></script>=1+1"
ANNS_JOB, ANNS_LIVE_JOB, BOBS_JOB, BOBS_LIVE_JOB, REUSED_ID = "5550001", "5550002", "7770001", "7770002", "4440001"
# What only Bob's jobs have: his name, account, ids and jobs' names, and the memory in his samples and his GPU's state.
OF_BOB = (BOB, "lab-bob", "77700", "bobs-", "31337", "30.6 GiB", "27182", "26.5 GiB")
OF_ANN = (ANN, "lab-ann", "55500", "anns-", "12345", "12.1 GiB")
NODES = "NodeName=g[1-2] CPUs=32 RealMemory=256000 Gres=gpu:h100:4\nPartitionName=gpu Nodes=g[1-2]\n"
BEGAN = int(time.time()) // 86_400 * 86_400 - 4 * 86_400


@dataclass
class Portal:
    process: subprocess.Popen
    log: object
    address: str

    @property
    def links(self):
        return re.findall(r"\S+token=\S+", self.log.read_text())

    def client(self, user=None, **options):
        """For a portal on a socket, as its proxy would ask for the user."""
        is_socket, headers = self.address.startswith("/"), {"X-Remote-User": user} if user else {}
        transport = httpx.HTTPTransport(uds=self.address) if is_socket else None
        base = "http://portal/" if is_socket else self.address
        return httpx.Client(
            base_url=base, transport=transport, headers=headers, timeout=120, trust_env=False, **options
        )

    def owner(self):
        client = self.client()
        client.headers["Authorization"] = f"Bearer {self.links[0].partition('token=')[2]}"
        return client


@contextmanager
def serving(folder, *arguments, settings="", path=None, name="portal"):
    """Without `path`, it finds no Slurm."""
    (folder / f"{name}.toml").write_text(settings)
    variables = {"FALLOW_CONFIG": str(folder / f"{name}.toml"), "PATH": str(path or folder / "no-commands")}
    with (log := folder / f"{name}.log").open("w") as stream:
        command = [*FALLOW, "serve", "--listen=0", *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | variables, stdout=stream, stderr=stream)
    try:
        until(lambda: process.poll() is not None or "listens on" in log.read_text(), 240)
        assert process.poll() is None, log.read_text()
        portal = Portal(process, log, re.search(r"listens on (\S+)", log.read_text())[1])
        until(lambda: portal.links or any(word in command for word in ("--munge", "--user-header")))
        yield portal
    finally:
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    assert "Traceback" not in log.read_text(), log.read_text()


def ready(client, path="api/jobs"):
    """The answer, once the portal has read the store or made the result."""
    return until(lambda: (found := client.get(path)).status_code not in (202, 503) and [found], 300)[0]


def finished(client, task):
    def ended():
        found = client.get(f"api/whatif/{task['id']}").json()
        return found if found["state"] not in ("waiting", "running") else time.sleep(0.3)

    return until(ended, 300)


@contextmanager
def running_munge(folder):
    """The daemon's socket."""
    if not shutil.which("munged"):
        pytest.skip("needs MUNGE: apt-get install munge")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed"))
    with subprocess.Popen(
        ["munged", "-fF", f"--socket={folder}/munge.sock", *files], stderr=subprocess.DEVNULL
    ) as daemon:
        try:
            until((folder / "munge.sock").exists)
            yield folder / "munge.sock"
        finally:
            daemon.terminate()


def proof(munge_socket, user, request):
    command = ["munge", f"--socket={munge_socket}"]
    done = subprocess.run(
        command, input=_payload(request), capture_output=True, check=True, user=pwd.getpwnam(user).pw_uid
    )
    return {"Authorization": f"Munge {done.stdout.decode().strip()}"}


def small_store(folder):
    """Four days of Ann's and Bob's jobs. One id was Bob's and then Ann's, and one of her jobs has markup for a name."""
    at = BEGAN - T0

    def row(number, user, submit, **changes):
        word = "ann" if user == ANN else "bob"
        names = {"User": user, "Account": f"lab-{word}", "JobName": f"{word}s-run", "NodeList": "g1"}
        held = {"AllocTRES": "billing=9,cpu=2,gres/gpu=1,node=1"}
        return sacct_row(
            number, at + submit, changes.pop("wait", 0), changes.pop("run", HOUR), **names | held | changes
        )

    rows = [row(ANNS_JOB, ANN, 600, run=300, JobName=f"anns-{MARKUP}"), row(BOBS_JOB, BOB, 600, run=300)]
    rows += [row(REUSED_ID, BOB, 2000, run=300), row(REUSED_ID, ANN, 3 * 86_400, run=300)]
    for nth in range(10, 90):
        rows += [row(f"55500{nth}", ANN, nth * HOUR, wait=nth), row(f"77700{nth}", BOB, nth * HOUR, NodeList="g2")]
    (folder / "slurm.conf").write_text(NODES)
    import_history(
        write_sacct(folder / "jobs.txt", rows), store=folder / "store", cluster=ClusterOptions(folder / "slurm.conf")
    )
    starved = np.where(np.arange(3000) % 20 < 14, 0, 80)
    return fill(
        folder / "store",
        recording(ANNS_JOB, 600, 300, [gpu(starved, memory=12345)], origin=BEGAN, user=ANN),
        recording(BOBS_JOB, 600, 300, [gpu(40, memory=31337)], first_gpu=1, origin=BEGAN, user=BOB),
        recording(REUSED_ID, 2000, 300, [gpu(40, memory=31337)], origin=BEGAN, user=BOB),
    )


def slurm_commands(folder):
    """A Slurm in which Ann and Bob each run a job on g1, and Bob has one that waits. Each call is noted in `asked`."""
    (commands := folder / "bin").mkdir()
    now = int(time.time()) - 900
    nodes = (f"NodeName=g{n} Gres=gpu:h100:4 GresUsed=gpu:h100:{used} State=MIXED" for n, used in ((1, 3), (2, 0)))
    (folder / "nodes.txt").write_text("\n\n".join(nodes) + "\n")
    jobs = [(ANNS_LIVE_JOB, ANN, "ann", "RUNNING", "g1"), (BOBS_LIVE_JOB, BOB, "bob", "RUNNING", "g1")]
    lines = (
        f"{job}@{job}@{user}@lab-{word}@gpu@{state}@Priority@{now}@{now}@{node}@cpu=2,gres/gpu=2@{word}s-live@\n"
        for job, user, word, state, node in [*jobs, ("7770003", BOB, "bob", "PENDING", "")]
    )
    (folder / "queue.txt").write_text("".join(lines))
    scripts = {
        "scontrol": f'case "$*" in *nodes) cat {folder}/nodes.txt;; esac',
        "squeue": f'for word; do mark="<${{word##*<}}"; done; sed "s/@/$mark/g" {folder}/queue.txt',
    }
    for name, text in scripts.items():
        (commands / name).write_text(f"#!/bin/sh\nPATH={os.defpath}\necho {name} >> {folder}/asked\n{text}\n")
        (commands / name).chmod(0o755)
    if unmunge := shutil.which("unmunge"):
        (commands / "unmunge").symlink_to(unmunge)
    return commands


def certificate(folder):
    """For loopback. Its key is `key.pem` beside it."""
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=portal -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True, capture_output=True
    )
    return folder / "cert.pem"
