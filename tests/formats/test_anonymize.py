"""`--anonymize`: every name of the site's own holds a marker, and no output may."""

import base64
import gzip
import json
import re
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
from helpers.anonymity import MARKER, contents, figures, page_text
from helpers.busy_log import scheduled, submissions
from helpers.priced_log import CONF, DAY, site_log
from helpers.sites import PLAIN, options
from helpers.support import CAPTURES, T0, jobstats, refusal, run, run_json, sacct_row, write_sacct

from fallow.formats.anonymous.collection import anonymous_collection
from fallow.formats.collection import MANIFEST as MANIFEST_NAME
from fallow.formats.collection import Manifest, collected_history, write_collection
from fallow.ingest.inputs import Inputs
from fallow.ingest.sources import load_history
from fallow.model.input_guards import decode_json
from fallow.model.notices import Notice
from fallow.slurm.aliases import Aliases

MANIFEST = Manifest(*(datetime.fromtimestamp(T0 + days * DAY, UTC) for days in (1, 0, 1)), notices=())
SETTINGS = """JobSubmitPlugins=lua,zqxsubmit
PrioritySiteFactorPlugin=site_factor/zqxfactor
PriorityType=priority/multifactor
PriorityWeightTRES=CPU=1,License/zqxlab=10,GRES/zqxdisk=5,GRES/gpu:zqx_a100=9
PriorityFlags=ZQXFLAG
SchedulerParameters=max_rpc_cnt=150,zqxoption=/zqx/path
Licenses=zqxlab:4
SuspendProgram=/zqx/suspend
TopologyPlugin=topology/zqxtopo
PartitionName=zqxunused Nodes=zqxa1 TRESBillingWeights="CPU=1,GRES/gpu=1,GRES/gpu:zqxgone=4"
PartitionName=zqxfree Nodes=zqxa1 TRESBillingWeights="CPU=1"
"""


def marked(text):
    for name in ("a100", "v100"):
        text = text.replace(name, f"zqx_{name}")
    text = re.sub(r"\b(?=[avc](?:[12]\b|\[))|(?<=Name=)(?=lab|gpu|cpu)", MARKER, text)
    return text.replace("CPU=1,", "CPU=1,License/zqxlab=2,")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp(MARKER)
    rows = [
        row
        | {name: MARKER + row[name] for name in ("User", "Account", "Partition", "NodeList", "JobName")}
        | {"AllocTRES": marked(row["AllocTRES"]), "AdminComment": jobstats([10], 1000) * (row["Account"] == "ml")}
        | {"QOS": "zqxqos", "Cluster": "zqxlab", "Reservation": "zqxheld" * (row["JobID"] == 5)}
        for row in site_log((0.8, 0.3, 0.6), days=8)
    ]
    write_sacct(folder / "log", [*rows, rows[0] | {"JobID": 9999, "Start": "zqxtime"}])
    (folder / "conf").write_text(marked(CONF) + SETTINGS)
    (folder / "qos").write_text("Name|Priority|GrpTRES\nzqxqos|0|license/zqxlab=2,gres/zqxdisk:zqxfast=1\n")
    (folder / "budgets").write_text("account,budget_su\nzqxml,20000\nzqxabsent,5\n")
    return folder


def arguments(site):
    return site / "log", "--cluster", site / "conf", "--slurm-config", site / "qos"


@pytest.mark.parametrize("form", ["table", "json", "csv"])
def test_a_report_names_nothing_of_the_site(site, form, tmp_path):
    result = run("report", *arguments(site), "--anonymize", "--format", form, "--out", tmp_path / "page")
    assert MARKER not in (result.output + page_text(tmp_path / "page")).lower()
    if form == "json":
        study = json.loads(result.stdout)
        assert {"JobSubmitPlugins=lua,name", "SchedulerParameters=max_rpc_cnt=", "limits on license/license"} <= {
            re.sub("[0-9]+$", "", text) for text in study["comparison"]["model"]["unmodelled"]
        }
        assert {row["name"] for row in study["efficiency"]["by_gpu_type"]} == {"type001_a100", "type002_v100"}
        plain = run_json("report", *arguments(site), "--out", tmp_path / "page")
        plain["pricing"]["partitions"] = []
        assert figures(study) == figures(plain)


@pytest.mark.parametrize("form", ["table", "json", "csv"])
def test_prices_name_nothing_of_the_site(site, form, tmp_path):
    options = (*arguments(site), "--budgets", site / "budgets", "--speedup", "zqx_a100=40")
    files = "--out", tmp_path / "page", "--bills", tmp_path / "bills"
    result = run("price", *options, *files, "--anonymize", "--format", form)
    bills = (tmp_path / "bills").read_text()
    assert MARKER not in (result.output + page_text(tmp_path / "page") + bills).lower()
    assert "account,account001," in bills and "Slurm's lines are left out" in result.stderr
    if form == "json":
        pricing, plain = json.loads(result.stdout), run_json("price", *options)
        assert plain["lines"] and not pricing["lines"] and pricing["outlook"]
        assert {flaw["rule"] for flaw in pricing["audit"]} >= {"doubled_weight", "free_gpus"}
        assert figures(pricing) == figures(plain | {"partitions": []})


def test_prices_without_a_history_name_nothing_either(site):
    for cluster in (("--cluster", site / "conf"), ()):
        result = run("price", "--speedup", "zqx_a100=40", *cluster, "--anonymize")
        assert MARKER not in result.output and "type001_a100" in result.stdout


def test_a_ledger_keeps_the_real_types_so_that_the_next_run_can_go_on(site, tmp_path):
    run("price", *arguments(site), "--ledger", tmp_path / "rates", "--anonymize")
    assert json.loads((tmp_path / "rates").read_text())["periods"][0]["rates"].keys() == {"zqx_a100", "zqx_v100"}


@pytest.mark.parametrize(
    ("method", "text", "expected"),
    [
        ("gpu_type", "nvidia_h100_nvl_1g.12gb", "nvidia_h100_nvl_1g.12gb"),
        ("gpu_type", "a100-sxm4-80gb", "a100-sxm4-80gb"),
        ("gpu_type", "smith-a100_80gb_3g.40gb", "type001_a100_80_3g.40gb"),
        ("gpu_type", "smith", "type001"),
        ("gres", "gpu:rtx3090:4(S:0-1),scratch:ssd:no_consume:1T", "gpu:rtx3090:4,gres001:type001:no_consume:1T"),
        ("tres", "Mem=.25G,License/a@b=2,bb/own=x,odd=1", "Mem=.25G,License/license001=2,bb/name001=?,name002=1"),
        ("features", "[ib*2&(x y|ib)],a*b", "[feature001*2&(feature002|feature001)],feature003"),
        ("hosts", "b[1-2],a7", "node[001-003]"),
        ("words", "FORCE:4,bf_window=2880,own=10.0.0.1", "FORCE:4,bf_window=2880,name001=name002"),
    ],
)
def test_slurms_notations_keep_their_meaning(method, text, expected):
    assert getattr(Aliases(), method)(text) == expected


def anonymous(files, manifest=MANIFEST):
    manifest, files = anonymous_collection(manifest, {name: text.encode() for name, text in files.items()})
    return collected_history(manifest, files, "test"), {name: data.decode() for name, data in files.items()}


def test_what_is_not_known_is_dropped(tmp_path):
    rows = [sacct_row(1, WCKey="zqx", UID=4711, Priority="zqx", State="CANCELLED by 4711", AdminComment="zqx")]
    history, files = anonymous(
        {
            "sacct.txt": write_sacct(tmp_path / "log", rows).read_text(),
            "zqx.txt": "zqx",
            "scontrol-config.txt": "PriorityZqx = zqx\nSLURM_VERSION = 24.11.5-zqx\nPriorityParameters = 4711\n",
            "scontrol-nodes.txt": "NodeName=zqx Zqx=1 CPUTot=4\n   Reason=zqx CPUTot=4711 Extra=zqx [zqx@4711]\n",
            "sacctmgr-qos.txt": "Name|Description|MinPrioThres|MinTRES|Preempt\nzqxa|zqx|7|gres/gpu=1|normal,zqxb\n",
            "sacctmgr-events.txt": f"NodeName|TimeStart|TimeEnd|State|Reason\nzqx|{T0}|Unknown|DOWN*|\nzqx|a|b|c|d\n",
            "sacctmgr-associations.txt": "Cluster|Account|User|Comment\nzqxa|root||zqx\nzqxb|root||10.0.47.11\n",
        },
        Manifest(MANIFEST.collected, MANIFEST.since, MANIFEST.until, (Notice("note", "It failed.", ("zqx",)),)),
    )
    assert not re.search("zqx|4711", repr((files, history.notices)).lower())
    assert history.jobs["state"].to_list() == ["CANCELLED"] and history.outages.rows()[0][::3] == ("node001", "DOWN*")
    assert files["sacctmgr-qos.txt"] == "Name|MinPrioThres|MinTRES|Preempt\nqos001|7|gres/gpu=1|normal,qos002\n"
    assert files["sacctmgr-associations.txt"] == "Cluster|Account|User\ncluster001|root|\ncluster002|root|\n"
    assert files["scontrol-config.txt"].startswith("SLURM_VERSION = 24.11.5\n")


def test_series_stay_apart_and_jobstats_keeps_only_its_figures(tmp_path):
    names = ["run1", "run22", "run", "other1", *(f"{letter}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")]
    packed = {"zqx": "zqx", "nodes": {"zqx": {"gpu_utilization": {"0": 10, "GPU-zqx": 30}, "zqx": 1}}}
    comment = "zqx JS1:" + base64.b64encode(gzip.compress(json.dumps(packed).encode())).decode()
    rows = [sacct_row(nth, AdminComment=comment, JobName=name) for nth, name in enumerate(names, 1)]
    history, files = anonymous({"sacct.txt": write_sacct(tmp_path / "log", rows).read_text()})
    series = history.jobs["name"].str.replace_all("[0-9]+", "#")
    assert series[0] == series[1] and series.n_unique() == len(names) - 1
    assert set(history.jobs["gpu_busy_pct"]) == {20}
    unpacked = gzip.decompress(base64.b64decode(re.search(r"JS1:([\w+/=]+)", files["sacct.txt"])[1]))
    assert json.loads(unpacked) == {"nodes": {"node001": {"gpu_utilization": {"0": 10, "name001": 30}}}}


@pytest.fixture
def collections(tmp_path):
    """A real collection, and the same with aliases."""
    plain, hidden = CAPTURES / "format-1/collection.zip", tmp_path / "hidden.zip"
    with zipfile.ZipFile(plain) as archive, hidden.open("wb") as stream:
        files = {name: archive.read(name) for name in archive.namelist()}
        write_collection(stream, *anonymous_collection(decode_json(files[MANIFEST_NAME], Manifest), files))
    return plain, hidden


def test_an_anonymised_collection_is_known_as_such_in_a_store_too_and_gives_no_lines(collections, tmp_path):
    plain, hidden = collections
    for _ in range(2):
        run("import", hidden, "--store", tmp_path / "store")
    histories = (load_history(Inputs.of(source)) for source in (*collections, tmp_path / "store"))
    assert [history.is_anonymized for history in histories] == [False, True, True]
    assert [bool(run_json("price", source)["lines"]) for source in (plain, hidden)] == [True, False]
    assert run_json("report", hidden, "--out", tmp_path / "page")["pricing"]["lines"] == []
    assert "/" not in re.sub(r"(?i)(gres|fs|N|[a-z_]+ = [a-z_]+)/", "", contents(hidden))


def test_aliases_are_not_mixed_with_other_history(collections, tmp_path):
    assert "aliases hold for it alone" in refusal("jobs", *collections)
    for nth, (first, second) in enumerate((collections, collections[::-1])):
        run("import", first, "--store", tmp_path / str(nth))
        assert "Import into a new store" in refusal("import", second, "--store", tmp_path / str(nth))


def test_nothing_for_slurm_is_written_from_aliases(tmp_path):
    rows, hidden = scheduled(submissions(1), tmp_path / "log").read_bytes(), tmp_path / "hidden.zip"
    with hidden.open("wb") as stream:
        whole = Manifest(MANIFEST.collected + timedelta(30), MANIFEST.since, MANIFEST.until + timedelta(30), ())
        write_collection(stream, *anonymous_collection(whole, {"sacct.txt": rows}))
    found = run_json("recommend", hidden, *options(tmp_path, PLAIN), "--out", tmp_path / "advice")
    assert found["best"] and found["configuration"] is None and "real names" in found["missing"][0]["what"]
    assert "is anonymised" in refusal("predict", hidden, "--out", tmp_path / "table")
