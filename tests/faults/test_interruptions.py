"""Kills, full disks and company: a store opens, keeps what it acknowledged, and holds nothing twice."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys

import pytest
from helpers.support import FULL, ROOT, T0, sacct_row, seeds, write_sacct
from helpers.workloads import KEYS, WORK, gpu_log, rows, segment

import fallow

PYTHONPATH = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
PAGE = 4096


def victim(name, folder, last):
    command = [sys.executable, "-m", "helpers.victim", name, folder, str(last)]
    return subprocess.run(command, env=PYTHONPATH, capture_output=True, timeout=120)


def copied(template, folder):
    shutil.copytree(template, folder, dirs_exist_ok=True)
    (folder / "spool/store").unlink(missing_ok=True)
    return folder


def keys(folder):
    return {table: rows(folder / "store", table) for table in KEYS}


def everything(folder):
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    # Imports have random ids, and an interrupted one has a record of its own.
    files = [name for name in files if not re.fullmatch(r"store/imports/\w{8}\.[\w.]*(json|parquet)", name)]
    periods = fallow.query_store("SELECT * FROM periods ORDER BY gpu_uuid, start", store=folder / "store").rows()
    return files, periods, [rows(folder / "store", table, "*") for table in KEYS]


class Case:
    """The work's inputs, and the store before it and after one undisturbed run."""

    def __init__(self, name, folder):
        self.name, self.work, self.template = name, WORK[name], folder / "template"
        self.template.mkdir()
        self.work.prepare(self.template)
        self.lines = int(victim(name, copied(self.template, folder / "whole"), 0).stdout)
        self.before, self.after = keys(self.template), keys(folder / "whole")
        self.work.finish(folder / "whole")
        self.whole = everything(folder / "whole")
        assert self.before != self.after

    def check(self, folder):
        """What an interruption has left, and then that running again finishes the work."""
        found = keys(folder)
        for table, present in found.items():
            before, after = set(self.before[table]), set(self.after[table])
            assert len(set(present)) == len(present), table
            assert before & after <= set(present) <= before | after, table
        # A segment that has left the spool has been acknowledged.
        for path in self.template.glob("spool/*.spool"):
            start = T0 + int(path.name[:13])
            stored = sum(start < time.timestamp() <= start + 6 for *_, time in found["samples"])
            assert stored == 60 or (folder / "spool" / path.name).exists()
        self.work.finish(folder)
        assert everything(folder) == self.whole


@pytest.fixture(scope="module", params=WORK)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_a_kill_at_any_point(case, seed, tmp_path):
    last = random.Random(f"{case.name} {seed}").randint(1, case.lines)
    assert victim(case.name, copied(case.template, tmp_path), last).returncode == -signal.SIGKILL
    case.check(tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root: sudo make test")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("free_pages", range(0, 24, 1 if FULL else 13))
def test_a_full_disk(case, free_pages, small_disk):
    copied(case.template, small_disk)
    if (small_disk / "spool").exists():
        (small_disk / "spool/store").write_text(str(small_disk / "store"))
    (small_disk / "ballast").write_bytes(bytes(PAGE * (os.statvfs(small_disk).f_bavail - free_pages)))
    try:
        case.work.run(small_disk)
    except fallow.FallowError as error:
        assert "No space left on device" in str(error) and case.name != "expiry"
    else:
        assert free_pages or case.name == "expiry"
    (small_disk / "ballast").unlink()
    case.check(small_disk)


def test_writers_side_by_side_and_a_reader(tmp_path):
    """Two importers and a monitor all write the same day of the same node."""
    rounds, store = 30 if FULL else 4, tmp_path / "store"
    fallow.import_history(write_sacct(tmp_path / "first", [sacct_row(1)]), store=store)
    batches = [[], [], []]
    for nth in range(rounds):
        batches[0].append(segment(tmp_path / "waiting", 40 * nth))
        batches[1].append(segment(tmp_path / "copied", 40 * nth + 20))
        batches[2].append(gpu_log(tmp_path / f"{nth}.csv", -9000 + 50 * nth, -9000 + 50 * nth + 10))
        for side in (1, 2):
            batches[side].append(write_sacct(tmp_path / f"log-{side}-{nth}", [sacct_row(1000 * side + nth)]))
    (tmp_path / "spool").mkdir()
    monitor = "path.rename(folder / 'spool' / path.name); WORK['writer'].run(folder)"
    importer = "fallow.import_history(path, store=folder / 'store', samples=fallow.SampleOptions('g1'))"
    head = "import sys, pathlib, fallow\nfrom helpers.workloads import WORK\n"
    head += "folder, *paths = map(pathlib.Path, sys.argv[1:])\n"
    writers = [
        subprocess.Popen([sys.executable, "-c", f"{head}for path in paths: {step}", tmp_path, *batch], env=PYTHONPATH)
        for step, batch in zip((monitor, importer, importer), batches, strict=True)
    ]
    seen = {table: set() for table in KEYS}
    try:
        while True:
            ended = None not in [writer.poll() for writer in writers]
            for table, present in keys(tmp_path).items():
                assert len(set(present)) == len(present) and seen[table] <= set(present), table
                seen[table] = set(present)
            if ended:
                break
    finally:
        assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    assert (len(seen["jobs"]), len(seen["samples"])) == (1 + 2 * rounds, 130 * rounds)
    assert fallow.query_store("SELECT sum(gpu_s) FROM summaries", store=store).item() == 22 * rounds


def test_a_spool_that_is_imported_and_then_delivered_counts_once(tmp_path):
    segments = [segment(tmp_path / "spool", start) for start in (0, 6, 12)]
    assert fallow.import_history(segments, store=tmp_path / "store").samples_new == 180
    WORK["writer"].run(tmp_path)
    assert len(rows(tmp_path / "store", "samples")) == 180
    assert fallow.query_store("SELECT sum(gpu_s) FROM summaries", store=tmp_path / "store").item() == 18


def test_a_shorter_copy_of_a_delivered_segment_takes_nothing_away(tmp_path):
    segment(tmp_path / "spool", 0, length=9)
    WORK["writer"].run(tmp_path)
    assert fallow.import_history(segment(tmp_path / "copy", 0, length=6), store=tmp_path / "store").samples_new == 0
    assert len(rows(tmp_path / "store", "samples")) == 90
