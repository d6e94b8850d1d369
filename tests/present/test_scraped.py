"""The GPUs now, from a real Prometheus with generated series under dcgm-exporter's names."""

import time
from datetime import UTC, datetime

import pytest
from helpers.monitors import until
from helpers.portal import serving, slurm_commands, small_store
from helpers.prometheus import prometheus

from fallow.present.gpus import gpus_now
from fallow.present.prometheus import ScrapedGpus
from fallow.present.slurm import QueuedJob, SlurmNode


@pytest.fixture(scope="module", params=["labelled", "unlabelled"])
def scraped(request, tmp_path_factory):
    """The server's address, the present, and whether it has `hpc_job`. The series go on, for a slow machine."""
    is_labelled = request.param == "labelled"
    now, lines = int(time.time()), {"DEV_GPU_UTIL": [], "DEV_FB_USED": []}

    def add(node, index, busy_until, mib, job=None, times=range(-7200, 900, 30)):
        labels = f'Hostname="{node}",gpu="{index}",UUID="GPU-{node}-{index}",modelName="H100"' + f',hpc_job="{job}"' * (
            bool(job) and is_labelled
        )
        lines["DEV_GPU_UTIL"] += [f"{{{labels}}} {90 * (at < busy_until)} {now + at}" for at in times]
        lines["DEV_FB_USED"] += [f"{{{labels}}} {mib} {now + at}" for at in times]

    add("g1", 0, 9999, 9000, 11)
    add("g1", 1, -1800, 9000, 12)
    add("g1", 2, -9999, 9000, 12, [*range(-7200, -3000, 30), *range(-1200, 900, 30)])
    add("g1", 3, -9999, 0)
    for index, (busy_until, mib) in enumerate([(9999, 9000), (-600, 9000), (-9999, 0), (-9999, 0)]):
        add("g2", index, busy_until, mib, 13 * (index < 3))
    add("g3", 0, -9999, 9000, 14, range(-7200, -200, 30))
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "series.txt").write_text(
        "".join(f"DCGM_FI_{name}{line}\n" for name, own in lines.items() for line in own) + "# EOF\n"
    )
    with prometheus(folder) as url:
        yield url, now, is_labelled


def test_statuses_and_idle_times_reach_back_before_the_first_look(scraped):
    url, now, is_labelled = scraped
    began = datetime.fromtimestamp(now - 5400, UTC)
    jobs = [("11", "g1", 1), ("12", "g1", 2), ("13", "g2", 3), ("14", "g3", 1)]
    queue = [
        QueuedJob(own, own, "ann", None, "gpu", "", "RUNNING", None, began, began, (node,), gpus)
        for own, node, gpus in jobs
    ]
    nodes = [
        SlurmNode(name, {"h100": count}, {"h100": held}, False, False)
        for name, count, held in (("g1", 4, 3), ("g2", 4, 3), ("g3", 1, 1))
    ]
    (gpus := ScrapedGpus(url)).ask()
    found, late_s = list(gpus_now(nodes, gpus.states(queue), datetime.now(UTC))), time.time() - now
    assert [gpu.status for gpu in found[:8]] == ["working", "idle", "idle", "free"] * 2
    # Without labels, two jobs' GPUs cannot be told apart. Of two unused GPUs one is held, but nothing says which.
    assert [gpu.job_ids for gpu in found[:3]] == ([("11",), ("12",), ("12",)] if is_labelled else [()] * 3)
    assert [(gpu.index, *gpu.job_ids) for gpu in found[4:7]] == [
        (0, "13"),
        (1, "13"),
        (2 if is_labelled else None, "13"),
    ]
    # Nothing that a job may hold is free because Slurm does not answer.
    unplaced = [gpu.status for gpu in gpus_now(None, gpus.states(None), datetime.now(UTC))][:4]
    assert unplaced == ["working", *(["idle", "idle", "free"] if is_labelled else ["silent"] * 3)]
    # More GPUs are in use than the one job holds, so some are someone else's.
    crowded = gpus_now(nodes, gpus.states(queue[:1]), datetime.now(UTC))
    assert sum("11" in gpu.job_ids for gpu in crowded) == is_labelled
    assert found[8].status == "silent"
    # Never longer than it was: from the last work, from a gap, and from the job's start.
    for gpu, truth_s in zip((found[1], found[2], found[5], found[6]), (1830, 1200, 630, 5400), strict=True):
        assert truth_s - 330 <= gpu.idle_s <= truth_s + late_s


@pytest.mark.parametrize("scraped", ["unlabelled"], indirect=True)
def test_the_portal_shows_them_and_says_when_prometheus_is_gone(scraped, tmp_path):
    store, commands = small_store(tmp_path), slurm_commands(tmp_path)
    with serving(tmp_path, store, "--prometheus", scraped[0], path=commands) as portal:
        until(lambda: portal.owner().get("api/now").json()["by_gpu_type"][0]["working"] == 2 or time.sleep(1), 120)
    with serving(tmp_path, store, "--prometheus", f"{scraped[0]}/nowhere", path=commands) as portal:
        found = until(lambda: (now := portal.owner().get("api/now").json())["warnings"] and now)
    assert "Prometheus cannot be read" in found["warnings"][0] and found["by_gpu_type"][0]["held"] == 3
