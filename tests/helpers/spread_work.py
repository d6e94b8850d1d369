"""Work to compare between this machine and Dask. `run` gives a command's JSON, from the folder of the inputs."""

import json

import fallow
from helpers.busy_log import CLUSTER, scheduled, submissions
from helpers.standin.recordings import Recordings
from helpers.support import HOUR, T0

NODES, JOBS_A_NODE, LENGTH_S, GPUS = 3, 3, 120, 2
TABLES = {
    "jobs": "job_id",
    "samples": "gpu_uuid, time",
    "timeline": "gpu_uuid, start",
    "summaries": "gpu_uuid, start",
    "periods": "gpu_uuid, start, period_s",
}


def write_inputs(folder):
    """Each node's last recording overlaps the one before, and a log's times carry no zone."""
    scheduled(submissions(1, count=900), folder / "jobs.txt")
    recordings = Recordings(LENGTH_S, GPUS)
    for node in range(NODES):
        for nth, start_s in enumerate((0, HOUR, HOUR + LENGTH_S // 2)):
            recordings.write(folder / f"g{node}-{nth}.fallow", f"g{node}", 10 * node + nth + 1, T0 + start_s)
    rows = "".join(f"2026/01/02 00:00:{second:02}.000, g0, GPU-a, 50 %\n" for second in range(60))
    (folder / "smi.csv").write_text(f"timestamp, hostname, uuid, utilization.gpu [%]\n{rows}")
    return folder


def imported(run, store, *options):
    names = (f"g{node}-{nth}.fallow" for nth in range(JOBS_A_NODE) for node in range(NODES))
    result = run("import", "jobs.txt", *names, "smi.csv", "--store", store, *options)
    assert result["samples_new"] == NODES * GPUS * LENGTH_S * 25 + 60
    tables = [fallow.query_store(f"SELECT * FROM {name} ORDER BY {key}", store=store) for name, key in TABLES.items()]
    assert tables[-1]["period_s"].drop_nulls().round().unique().to_list() == [7]
    files = sorted(path.relative_to(store) for path in store.rglob("*") if path.parent.name != "imports")
    return result | {"store": None, "import_id": bool(result["import_id"])}, [table.rows() for table in tables], files


def recommended(run, command, out, *options):
    result = run(command, "jobs.txt", *CLUSTER, "--out", out, *options)
    assert result.get("comparison", result)["replays"] > 20
    return json.loads(json.dumps(result), object_hook=lambda fields: fields | {"engine_s": None})
