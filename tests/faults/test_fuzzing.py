"""Every parser written here gets damaged input, and must read it or refuse it with a message."""

import math
import random
import shutil
import traceback
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest
from helpers.mutation import damaged
from helpers.standin.segments import as_bytes, header, job, ns, steady
from helpers.support import CAPTURES, ROOT, sacct_row, seeds, write_sacct
from helpers.workloads import BUSY

import fallow
from fallow.config import load_settings
from fallow.formats.cluster.budgets import read_budgets
from fallow.formats.cluster.description import read_cluster
from fallow.formats.commands import read_commands
from fallow.formats.samples.dcgm_exporter import Series, read_series
from fallow.formats.text.values import parse_number
from fallow.model.samples.records import Client, Clients, HostUse, Record, Traffic
from fallow.model.units import parse_duration, parse_mib, parse_moment
from fallow.pack.journal import Journal
from fallow.pricing.ledger import read_ledger
from fallow.probes.cgroups import parse_job_cgroup
from fallow.sharing.pairs import read_pairs
from fallow.slurm.billing import parse_weights
from fallow.slurm.gres import parse_numbering
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.ids import array_tasks_from_mask, count_array_tasks, parse_state
from fallow.slurm.tres import gres_as_tres, parse_gres, parse_tres

LAB, FIRST = CAPTURES / "slurm-24.11", CAPTURES / "format-1"
NOW = datetime(2026, 1, 1, tzinfo=UTC)
VALUES = {
    "duration": (parse_duration, "1-02:03:04", "90s", "1h30m"),
    "size": (parse_mib, "1.5G", "512"),
    "moment": (
        lambda text: parse_moment(text, ZoneInfo("Europe/Oslo"), now=NOW),
        "2026-01-31T08:00",
        "now-30d",
        "1767225600",
    ),
    "number": (parse_number, "1,234.5", "12,5"),
    "tres": (parse_tres, "billing=4,cpu=2,gres/gpu:a100=1,gres/gpu=1,mem=1.50G,node=1"),
    "gres": (lambda text: (parse_gres(text), parse_tres(gres_as_tres(text))), "gpu:a100:4(S:0-1),shard:8"),
    "weights": (parse_weights, "CPU=1.0,Mem=0.25G,GRES/gpu:a100=30"),
    "hosts": (expand_hosts, "g[01-04,7],c1", "r[1-2]n[1-3]"),
    "array": (count_array_tasks, "36_[1-100:3,200%2]"),
    "mask": (array_tasks_from_mask, "0x1F4"),
    "state": (parse_state, "CANCELLED by 5", "OUT_OF_ME+"),
    "gres.conf": (
        lambda text: parse_numbering(text, "g1"),
        "NodeName=g[1-2] Name=gpu File=/dev/nvidia[0-3]\nAutoDetect=nvml",
    ),
    "cgroup": (
        parse_job_cgroup,
        "0::/system.slice/slurmstepd.scope/job_12/step_0/user/task_0",
        "4:cpu:/slurm/uid_1/job_3",
    ),
}


def crashes(read, inputs, *allowed):
    """One example for each place that raised anything else."""
    found = {}
    for given in inputs:
        try:
            read(given)
        except (fallow.InputError, *allowed):
            continue
        except BaseException as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/fallow/" in frame.filename]
            place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            found.setdefault(f"{type(error).__name__} at {place}", f"{error!s:.200} from {given!r:.150}")
    return found


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    parse, *sound = VALUES[name]
    rng = random.Random(name)
    for text in sound:
        parse(text)
    texts = (damaged(rng.choice(sound).encode(), rng).decode(errors="replace") for _ in seeds(100, 3000))
    assert not crashes(parse, texts, ValueError)


def with_config(path):
    log = write_sacct(path.with_name("log"), [sacct_row(n, submit=n, QOS="small") for n in range(1, 6)])
    slurm = fallow.SlurmOptions([path], "24.11")
    fallow.simulate_policy(log, policy="slurm", slurm=slurm, cluster=fallow.ClusterOptions(nodes=1, gpus_per_node=2))


def as_settings(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FALLOW_CONFIG", str(path))
        load_settings()


def as_samples(path):
    shutil.rmtree(store := path.with_name("store"), ignore_errors=True)
    fallow.import_history(path, store=store, samples=fallow.SampleOptions("g2"))
    fallow.query_store("SELECT * FROM usage", store=store)


def as_journal(path):
    Journal(path.rename(path.with_name("journal.jsonl")).parent)


SMI = "".join(f"2026/01/01 00:00:{n:02}.100, GPU-a, 0, 50 %, 100 MiB, 70.5 W\n" for n in range(9))
# Each with how many cases the quick tests can afford.
FILES = {
    "nodes": (read_cluster, LAB / "scontrol-nodes.txt", 30),
    "nodes.conf": (
        read_cluster,
        "NodeName=DEFAULT CPUs=8\nNodeName=g[1-2] RealMemory=9 Gres=gpu:a100:4\nPartitionName=a Nodes=ALL\n",
        30,
    ),
    "nodes.toml": (read_cluster, '[[nodes]]\ncount = 2\ncpus = 8\nmemory = "1G"\ngpus = {a100 = 4}\n', 30),
    "slurm.conf": (
        with_config,
        "PriorityType=priority/multifactor\nPriorityWeightAge=10\nPriorityMaxAge=7-0\nPriorityCalcPeriod=5\n"
        "PriorityWeightTRES=CPU=10,GRES/gpu=5\nSchedulerParameters=bf_window=60,bf_resolution=30,bf_interval=9\n"
        'PartitionName=gpu Nodes=g1 PriorityTier=2 TRESBillingWeights="CPU=1"\n',
        3,
    ),
    "qos": (
        with_config,
        "Name|Priority|UsageFactor|GrpTRES|MaxTRESPU|MaxJobsPU|Flags\nsmall|10|1.5|cpu=10|gres/gpu=1|2|\n",
        3,
    ),
    "associations": (
        with_config,
        "Cluster|Account|User|Share|Par Name|GrpTRES|MaxJobs\nc|a1||10|root|cpu=4|\nc|a1|u1|parent|||3\n",
        3,
    ),
    "reservations": (
        with_config,
        "Cluster|Name|TRES|TimeStart|TimeEnd\nc|r|cpu=4|2026-01-01T00:00:00|2026-01-02T00:00:00\n",
        3,
    ),
    "settings": (as_settings, 'store = "s"\n[findings]\nidle_edge_s = 12\n[notify]\nwarn_idle_after = "1h"\n', 30),
    "budgets": (read_budgets, 'account,budget_su\nml,"1,000"\nchem,20\n', 30),
    "commands": (read_commands, "# sweep\necho 'a b' \\\n  c\npython x.py --lr 1\n", 30),
    "pairs": (read_pairs, ROOT / "src/fallow/sharing/pairs.csv", 30),
    "ledger": (read_ledger, FIRST / "rates.json", 30),
    "journal": (as_journal, FIRST / "journal.jsonl", 30),
    "collection": (fallow.study_cluster, FIRST / "collection.zip", 5),
    "watched": (as_samples, FIRST / "watch.fallow", 3),
    "nvidia-smi": (
        as_samples,
        f"timestamp, uuid, index, utilization.gpu [%], memory.used [MiB], power.draw [W]\n{SMI}",
        3,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_files(name, tmp_path):
    read, sound, quick = FILES[name]
    sound, rng = sound.encode() if isinstance(sound, str) else sound.read_bytes(), random.Random(name)

    def from_file(data):
        (tmp_path / "input").write_bytes(data)
        read(tmp_path / "input")

    from_file(sound)
    assert not crashes(from_file, (damaged(sound, rng) for _ in seeds(quick, 40 * quick + 100)))


def odd(value, rng):
    """The same shape with one extreme value."""
    if isinstance(value, dict | list) and value:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = odd(value[key], rng)
        return value
    if isinstance(value, bytes):
        return damaged(value, rng)
    numbers = [0, -1, 2**31, 2**53, 2**63 - 1, -(2**63), 2**64 - 1]
    return rng.choice(["", "..", "a/b", "\0", "x" * 300] if isinstance(value, str) else numbers)


def test_recordings_with_sound_checksums_and_odd_values(tmp_path):
    rng = random.Random(0)
    slow = HostUse("1@0", ns(0), ns(2), 1, 1), Traffic(ns(0), ns(2), 5), Clients(ns(1), (Client("GPU-0", 7, 9, "1@0"),))
    sound = header(), *job(1, 0, 3), *slow, *steady(0, 3, BUSY)

    def changed():
        at = rng.randrange(len(sound))
        fields = odd(msgspec.msgpack.decode(msgspec.msgpack.encode(sound[at])), rng)
        try:
            return at, msgspec.convert(fields, Record)
        except msgspec.ValidationError:
            return at, sound[at]

    def imported(change):
        (tmp_path / "input").write_bytes(as_bytes(*sound[: change[0]], change[1], *sound[change[0] + 1 :]))
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        fallow.import_history(tmp_path / "input", store=tmp_path / "store")

    assert not crashes(imported, (changed() for _ in seeds(10, 600)), fallow.FallowError)


@pytest.mark.parametrize("mib", [2.0**64, math.inf])
def test_absurd_sizes_in_a_recording(mib, tmp_path):
    """In a sample it is a reading that the driver did not have. Any other is the recorder's own, and cannot be."""
    path, sound = tmp_path / "input", (header(), *job(1, 0, 3))
    path.write_bytes(as_bytes(*sound, HostUse("1@0", ns(0), ns(2), 1, mib), *steady(0, 3, BUSY)))
    with pytest.raises(fallow.InputError, match="impossible times or sizes"):
        fallow.import_history(path, store=tmp_path / "store")
    path.write_bytes(as_bytes(*sound, *steady(0, 3, BUSY | {"memory_used_mib": mib})))
    fallow.import_history(path, store=tmp_path / "store")
    assert fallow.query_store("SELECT memory_peak_mib, measured_s FROM summaries", store=tmp_path / "store").rows() == [
        (None, 3)
    ]


def test_series_from_prometheus():
    rng = random.Random(0)
    labels = {"__name__": "DCGM_FI_DEV_GPU_UTIL", "UUID": "GPU-a", "gpu": "0", "Hostname": "g1", "hpc_job": "12"}
    labels |= {"GPU_I_PROFILE": "1g.10gb", "GPU_I_ID": "3", "modelName": "H100"}
    sound = msgspec.json.encode([Series(labels, [(1e9 + 30 * n, "50") for n in range(4)])])

    def read(data):
        read_series(msgspec.json.decode(data, type=list[Series]), ratio_in_pct=False)

    assert not crashes(
        read, (damaged(sound, rng) for _ in seeds(100, 5000)), msgspec.DecodeError, UnicodeError, RecursionError
    )


@pytest.mark.parametrize("name", ["fallow-mpi.json", "launch-0-2-0/0.rank", "launch-0-2-0/0.guests"])
def test_mpi_records(name, tmp_path):
    folder, rng = shutil.copytree(FIRST / "mpi/record", tmp_path / "record"), random.Random(name)
    sound = (folder / name).read_bytes()

    def changed():
        """In place, since a record of another length is refused at once."""
        at = rng.choice([at for at in range(0, len(sound) - 8, 8) if any(sound[at : at + 8])])
        return at, rng.choice([0, -1, 1, 2**31, 2**62, -(2**62)]).to_bytes(8, "little", signed=True)

    def read(change):
        (folder / name).write_bytes(
            sound[: change[0]] + change[1] + sound[change[0] + 8 :] if isinstance(change, tuple) else change
        )
        fallow.read_mpi_record(folder)

    inputs = (changed() if name.endswith("rank") else damaged(sound, rng) for _ in seeds(5, 300))
    assert not crashes(read, inputs, fallow.FallowError)
