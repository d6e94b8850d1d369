import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import portal as site
from helpers.standin.states import gpu_state, publish
from msgspec.structs import replace


@dataclass
class Served:
    folder: object
    portal: object
    munge: object
    whatif: str


def publish_g1(store):
    """Ann and Bob each hold an idle GPU, and share a third."""
    now = time.time()
    anns, bobs = (
        replace(gpu_state("g1", index, job, now, now - 600, held_since=now - 900, user=user), memory_used_mib=mib)
        for index, (job, user, mib) in enumerate(
            ((site.ANNS_LIVE_JOB, site.ANN, 12345), (site.BOBS_LIVE_JOB, site.BOB, 27182))
        )
    )
    shared = replace(bobs, index=2, holders=anns.holders + bobs.holders, memory_used_mib=27182)
    publish(store, "g1", now, [anns, bobs, shared, replace(anns, index=3, holders=(), memory_used_mib=0)])


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The small site behind a proxy's socket, with MUNGE, live GPUs, a report and a what-if run."""
    folder, stopped = tmp_path_factory.mktemp("served"), threading.Event()
    store = site.small_store(folder)

    def keep_publishing():
        while not stopped.wait(5):
            # Some tests act as another user for a while.
            with suppress(PermissionError):
                publish_g1(store)

    publish_g1(store)
    threading.Thread(target=keep_publishing, daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="portal-") as name:
        (short := Path(name)).chmod(0o755)
        with site.running_munge(short) as munge:
            settings = f'[portal]\nmunge_socket = "{munge}"\ncoordinators = {{lab-ann = ["{site.COORDINATOR}"]}}\n'
            options = store, "--listen", short / "portal.sock", "--user-header", "X-Remote-User", "--munge"
            with site.serving(folder, *options, settings=settings, path=site.slurm_commands(folder)) as portal:
                operator = portal.client(site.OPERATOR)
                site.ready(operator)
                task = operator.post("api/whatif", json={"scenarios": [{"add_gpus": "h100=4", "name": site.MARKUP}]})
                assert site.finished(operator, task.json())["state"] == "done"
                assert site.ready(operator, "api/report").status_code == 200
                yield Served(folder, portal, munge, task.json()["id"])
    stopped.set()
