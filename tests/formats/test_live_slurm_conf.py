"""Generated slurm.conf files, read by a real slurmctld and by Fallow."""

import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from helpers.slurm_cluster import RELEASES, running_slurm
from helpers.slurm_confs import Conf
from helpers.support import FULL, seeds

from fallow.formats.cluster.description import read_cluster
from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.cluster.slurm_settings import read_settings

HEAD = """ClusterName=Other
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=slurm
AuthInfo=socket={cluster}/run/munge.sock
StateSaveLocation={folder}
SlurmctldPidFile={folder}/pid
SelectType=select/cons_tres
GresTypes=gpu,shard
MailProg=/bin/true
"""
# A second controller, which needs only munge. It lists its nodes without hearing from any.
ASK = """
export SLURM_CONF=$0/slurm.conf
slurmctld -D > $0/log 2>&1 & controller=$!
until grep -q 'Running as primary' $0/log; do kill -0 $controller || { tail $0/log >&2; exit 1; }; sleep .05; done
for what in nodes partitions config; do scontrol -a show $what > $0/$what; done
kill -9 $controller
"""


def as_slurm_lists(text):
    """Each node's name, CPUs, memory, GPUs and partitions, by the plainest reading of scontrol's listing."""
    for record in text.strip().split("\n\n"):
        values = dict(reversed(re.findall(r"(\w+)=(\S+)", record)))
        memory = int(values["RealMemory"]) - int(values.get("MemSpecLimit", 0))
        gpus = {kind: int(count) for kind, count in re.findall(r"gpu:(?:(\w+):)?(\d+)", values["Gres"])}
        if "Partitions" in values:
            partitions = set(values["Partitions"].split(","))
            yield values["NodeName"], int(values["CPUEfctv"]), memory if memory > 1 else None, gpus, partitions


def as_read(nodes):
    return [(node.name, node.cpus, node.mem_mib, dict(node.gres), set(node.partitions)) for node in nodes]


def resolved(site):
    """scontrol shows the cluster's PreemptMode for a partition that has none."""
    fallback = site.preempt_mode or frozenset(["off"])
    return {name: replace(own, preempt_mode=own.preempt_mode or fallback) for name, own in site.partitions.items()}


@pytest.mark.parametrize("release", RELEASES if FULL else ["24.11"])
def test_slurm_and_fallow_agree_on_generated_files(release):
    with running_slurm(release=release) as slurm:
        for seed in seeds(20, 150):
            folder = slurm.folder / f"work/{seed}"
            (folder / "conf.d").mkdir(parents=True)
            folder.chmod(0o777)
            head = HEAD.format(
                host=socket.gethostname().partition(".")[0], port=18_000 + seed, cluster=slurm.folder, folder=folder
            )
            for name, text in Conf(seed, release).files.items():
                (folder / name).write_text(head * (name == "slurm.conf") + text)
            slurm("sh", "-c", ASK, folder)
            conf, listing = folder / "slurm.conf", (folder / "nodes").read_text()
            expected = list(as_slurm_lists(listing))
            assert as_read(read_cluster(conf).nodes) == expected, seed
            assert as_read(parse_slurm_nodes(listing, Path("nodes"))) == expected, seed
            listed = read_settings({path: path.read_text() for path in (folder / "config", folder / "partitions")})
            written = read_settings({conf: conf.read_text()}, listed.version)
            assert (written.scheduling, resolved(written)) == (listed.scheduling, resolved(listed)), seed
            assert set(written.unmodelled) == set(listed.unmodelled), seed
