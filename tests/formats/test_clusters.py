"""Descriptions of a cluster."""

import pytest
from helpers.support import CAPTURES

from fallow.formats.cluster.description import read_cluster
from fallow.model.cluster import Cluster, Node
from fallow.model.errors import InputError

LAB = (
    Node("c1", 64, 256000, {}, 0, ("cpu",)),
    Node("g1", 32, 256000, {"a100": 4}, 0, ("gpu",)),
    Node("g2", 32, 256000, {"v100": 2}, 8, ("gpu",)),
)


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "cluster").write_text(text, encoding)
    return read_cluster(tmp_path / "cluster")


@pytest.mark.parametrize("version", ["slurm-22.05", "slurm-24.11"])
@pytest.mark.parametrize("name", ["scontrol-nodes.txt", "scontrol-nodes-o.txt"])
def test_scontrol(version, name, tmp_path):
    assert read_cluster(CAPTURES / version / name).nodes == LAB
    pasted = "$ scontrol show nodes\n" + (CAPTURES / version / name).read_text()
    assert written(tmp_path, pasted.replace("\n", "\r\n"), "utf-16").nodes == LAB


def test_slurm_conf(tmp_path):
    (tmp_path / "nodes.conf").write_text(
        "nodename=DEFAULT Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=1000\n"
        "NodeName=g[08-09] Gres=gpu:a100:3(S:0-1),gpu:1g.5gb:7 \\\n   Feature=fast MemSpecLimit=100 # CPUs=1\n"
        "NodeName=c1 CPUs=4 Gres=gpu:2\nNodeName=later CPUs=4 State=FUTURE\nNodeName=login CPUs=4\n"
    )
    cluster = written(
        tmp_path,
        "ClusterName=x\nInclude nodes.conf\nNodeSet=quick Feature=fast\n"
        'PartitionName=DEFAULT Nodes=g[08-09],c1\nPartitionName=all\nPartitionName=fast Nodes="quick"\n',
    )
    mixed = {"a100": 3, "1g.5gb": 7}
    assert cluster.nodes == (
        # 4 CPUs fit none of the default layout's counts, so Slurm takes the layout's.
        Node("c1", 32, 1000, {"": 2}, 0, ("all",)),
        *(Node(name, 32, 900, mixed, 0, ("all", "fast")) for name in ("g08", "g09")),
    )
    assert (cluster.whole_gpus, cluster.total("gpus")) == (8, 10)


def test_toml(tmp_path):
    text = '[[nodes]]\nnames = "g[1-2]"\nmemory = "2G"\ngpus = 4\ngpu_type = "A100"\n[[nodes]]\ncount = 3\ncpus = 8\n'
    cluster = written(tmp_path, text, "utf-8-sig")
    assert cluster.nodes[1] == Node("g2", None, 2048, {"a100": 4})
    assert (cluster.total("gpus"), cluster.total("cpus"), cluster.total("nodes")) == (8, 24, 5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[nodes]]\ncount = 2\ngpu = 4\n", "unknown field `gpu`"),
        ("[[nodes]]\ncount = -2\n", "count"),
        ("[[nodes]]\ncpus = 2\n", "count or names"),
        ("nodes = \n", "line 1"),
        ("\nNodeName=a CPUs=many\n", "line 2: CPUs=many"),
        ("NodeName=a[1-999999999] CPUs=1\n", "more than 1,000,000"),
        ("NodeName=a[1-2] CPUs=1\nNodeName=a2 CPUs=1\n", "a2 is described twice"),
        ("Include gone.conf\n", "gone.conf is not there"),
        ("Include cluster\n", "nest more than"),
        ("PartitionName=gpu Nodes=g[1-2]\n", "scontrol show nodes"),
    ],
)
def test_bad_descriptions_name_the_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        written(tmp_path, text)


@pytest.mark.parametrize(("factor", "big", "small"), [(1.1, 33, 11), (0.9, 27, 9)])
def test_scaling_keeps_the_mix_and_leaves_other_nodes(factor, big, small):
    nodes = [
        Node(f"{gpus}-{nth}", 8, gres={"": gpus}) for gpus, count in ((8, 30), (4, 10), (0, 7)) for nth in range(count)
    ]
    scaled = Cluster("file", tuple(nodes)).scaled(factor, "gpus")
    assert [sum(node.gpus == gpus for node in scaled.nodes) for gpus in (8, 4, 0)] == [big, small, 7]
