"""Input past the limits in docs/scale.md is refused, and input just inside them is read."""

import bz2
import gzip
import json
import lzma
import random
import zipfile

import msgspec
import polars as pl
import pytest
import zstandard
from helpers.standin.segments import as_bytes, header
from helpers.support import T0, refusal, run, run_json, sacct_row, seeds, write_sacct

from fallow.model import input_guards as limits

MIB = 1 << 20
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


@pytest.mark.parametrize("packer", PACKERS)
def test_data_that_would_unpack_to_40_gib(packer, tmp_path):
    (tmp_path / "log").write_bytes(PACKERS[packer](bytes(8 * MIB)) * 5000)
    assert "unpacks to over 500 times its size" in refusal("jobs", tmp_path / "log")


def test_other_containers_that_unpack_too_far(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log", bytes(257 * MIB))
    pl.select(submit=pl.repeat(T0, 4_000_000), run_s=1).write_parquet(tmp_path / "parquet")
    (tmp_path / "recording").write_bytes(gzip.compress(as_bytes(header()) + bytes(257 * MIB), 6))
    for name in ("zip", "parquet", "recording"):
        assert "unpacks to over 500 times" in refusal("import", tmp_path / name, "--store", tmp_path / "store")


def test_the_largest_unpacked_size():
    limits.check_unpacked(32 << 30, 1 << 30)
    with pytest.raises(OverflowError, match="over 32 GiB"):
        limits.check_unpacked((32 << 30) + 1, 1 << 30)


def test_a_long_line(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1), sacct_row(2, JobName="x" * 15 * MIB)])
    assert len(run_json("jobs", log)) == 2
    write_sacct(log, [sacct_row(1), sacct_row(2, JobName="x" * 16 * MIB)])
    small = write_sacct(tmp_path / "small", [sacct_row(1)])
    for command in (("jobs",), ("pack",), ("simulate", small, "--cluster"), ("report", small, "--slurm-config")):
        assert "line 3: it is longer than 16 MiB" in refusal(*command, log)


@pytest.mark.parametrize("seed", seeds(20, 500))
def test_nesting_is_counted_outside_strings(seed):
    rng, value = random.Random(seed), 0
    for _ in range(depth := rng.choice([1, 63, 64, 65, 66, 200])):
        text = "".join(rng.choices('[]{}"\\a', k=rng.randrange(5)))
        value = rng.choice([[text, value], [value, text, text], {text: value}])
    if depth <= 64:
        assert limits.decode_json(json.dumps(value), object) == value
    else:
        with pytest.raises(msgspec.DecodeError, match="nests more than 64 levels"):
            limits.decode_json(json.dumps(value), object)


def test_deep_nesting_in_files(tmp_path, monkeypatch):
    (tmp_path / "log.json").write_text('{"jobs": ' + "[" * 100_000)
    assert "nests more than 64 levels" in refusal("jobs", tmp_path / "log.json")
    log = write_sacct(tmp_path / "log", [sacct_row(1)])
    (tmp_path / "deep.toml").write_text("nodes = " + "[" * 100_000)
    assert "nests too deeply" in refusal("simulate", log, "--cluster", tmp_path / "deep.toml")
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "deep.toml"))
    assert "nests too deeply" in refusal("jobs", log)


@pytest.mark.parametrize("hosts", ["g[1-1000001]", "g[1-1001]n[1-1000]", "g[0-99999999999999999999]"])
def test_a_host_list_of_over_a_million(hosts, tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1)])
    (tmp_path / "slurm.conf").write_text(f"NodeName={hosts} CPUs=8\n")
    assert "more than 1,000,000 nodes" in refusal("simulate", log, "--cluster", tmp_path / "slurm.conf")
    assert "more than 1,000,000 nodes" in refusal("import", log, "--store", tmp_path / "store", "--node", hosts)


def test_an_array_past_slurms_largest(tmp_path):
    waiting = {"State": "PENDING", "Start": "Unknown", "End": "Unknown", "ElapsedRaw": 0}
    ids = "1_[0-4000000]", "2_[0-4000001]", f"3_[1-{'9' * 5000}]"
    log = write_sacct(tmp_path / "log", [sacct_row(job_id, **waiting) for job_id in ids])
    result = run("jobs", log, "--format", "json")
    assert [job["pending_tasks"] for job in json.loads(result.stdout)] == [4_000_001]
    assert "Rejected 2 rows" in result.stderr and "has tasks past 4,000,000" in result.stderr
