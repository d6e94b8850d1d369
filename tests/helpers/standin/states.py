"""Nodes' present states, for stores that are filled with generated samples. Times are Unix seconds."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count

import msgspec

from fallow.model.samples.node_state import FORMAT_VERSION, GpuHolder, GpuState, NodeState
from fallow.store.states import write_state


def moment(seconds):
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def gpu_state(node, index, job, read, idle_since, last_active=None, held_since=0, user="u1"):
    holder = GpuHolder("job", moment(held_since), str(job), str(job), user)
    times = map(moment, (read, last_active, idle_since))
    return GpuState(f"GPU-{node}-{index}", index, "H100", 1, 80_000, 2000, (holder,), "idle", *times)


def publish(store, node, now, gpus):
    write_state(store, node, msgspec.json.encode(NodeState(FORMAT_VERSION, node, moment(now), tuple(gpus))), "group")


@contextmanager
def publishing(store, now, gpus_by_node):
    """As monitors do, but many times a second, and by a clock that all but stands still."""
    done = threading.Event()

    def publish_all(nth):
        for node, gpus in gpus_by_node.items():
            publish(store, node, now + nth / 100_000, gpus)

    def renew():
        for nth in count(1):
            if done.wait(0.02):
                return
            publish_all(nth)

    publish_all(0)
    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
