"""Who can read what Fallow writes, asked of the kernel as other users."""

import os
import struct
import subprocess
import sys

import pytest
from helpers.other_users import DAEMON, NOBODY, OPERATORS, acting_as, mode, needs_root, readable, shared_folder, umask
from helpers.priced_log import CONF, DAY, site_log
from helpers.support import CAPTURES, refusal, run, run_json, sacct_row, write_sacct

from fallow.store.access import readable_by
from fallow.store.folder import locked_store
from fallow.system.files import replacing, write_text

pytestmark = needs_root
UMASKS = pytest.mark.parametrize("mask", [0o000, 0o022, 0o077], ids=oct)
COLLECTION = CAPTURES / "format-1/collection.zip"


@pytest.fixture
def here():
    with shared_folder() as folder:
        write_sacct(folder / "january", [sacct_row(1)]).chmod(0o644)
        write_sacct(folder / "march", [sacct_row(2, submit=70 * DAY)]).chmod(0o644)
        yield folder


def everything(folder):
    """But for locks, which no reader needs."""
    return {folder, *folder.rglob("*")} - set(folder.rglob(".lock"))


def jobs_in(store):
    return len(run_json("jobs", store))


def acl(user):
    """As `setfacl -m u:USER:rx,g::-,o::-` stores it."""
    entries = ((0x01, 7, -1), (0x02, 5, user.pw_uid), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1))
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@UMASKS
def test_new_pages_tables_and_stores_are_closed_to_others(here, mask):
    log = write_sacct(here / "log", site_log((0.8, 0.3, 0.6), days=1))
    (here / "conf").write_text(CONF)
    site = log, "--cluster", here / "conf"
    (out := here / "out").mkdir()
    with umask(mask):
        run("report", *site, "--out", out / "report.html")
        run("job", 1, *site, "--out", out / "job.html")
        run("price", *site, "--out", out / "price.html", "--bills", out / "bills.csv")
        run("simulate", *site, "--schedule", out / "schedule.csv")
        run("predict", log, "--out", out / "fallow-table.tsv")
        run("mpi", "show", CAPTURES / "format-1/mpi/record", "--out", out / "mpi.html")
        run("import", COLLECTION, "--store", out / "store")
        run("import", CAPTURES / "format-1/watch.fallow", "--store", out / "store")
        run("recommend", here / "january", "--nodes", 1, "--gpus-per-node", 1, "--out", out / "advice")
    written = everything(out) - {out, out / "advice"}
    assert len(written) > 18 and {out / "advice/recommendation.json", out / "store/nodes"} <= written
    assert [path for path in written if mode(path) & 0o007] == []
    assert mode(out / "report.html") == 0o660 & ~mask
    assert readable(written, NOBODY) == set()
    with acting_as(NOBODY):
        assert "permission denied. A store is closed" in refusal("jobs", out / "store")


def test_a_recording_is_closed_to_others(here):
    command = [sys.executable, "-m", "fallow", "watch", "--record", "run.fallow", "--", "true"]
    subprocess.run(command, umask=0, check=True, capture_output=True, timeout=120)
    assert mode(here / "run.fallow") == 0o660


def test_a_file_is_closed_while_it_is_written(here):
    with umask(0), replacing(here / "page"):
        (partial,) = here.glob(".page.*")
        assert readable([partial], NOBODY) == set()


@UMASKS
def test_a_table_that_root_writes_again_stays_readable_by_slurm(here, mask):
    table = here / "fallow-table.tsv"
    run("predict", here / "january", "--out", table)
    os.chown(table, DAEMON.pw_uid, OPERATORS)
    table.chmod(0o640)
    before = table.read_text()
    with umask(mask):
        run("predict", here / "march", "--out", table)
    assert table.read_text() != before
    assert (mode(table), table.stat().st_uid, table.stat().st_gid) == (0o640, DAEMON.pw_uid, OPERATORS)
    assert (readable([table], DAEMON), readable([table], NOBODY)) == ({table}, set())


def test_a_file_that_was_opened_stays_open(here):
    write_text(page := here / "page", "old")
    page.chmod(0o644)
    write_text(listed := here / "listed", "old")
    os.setxattr(listed, "system.posix_acl_access", acl(DAEMON))
    with umask(0o077):
        write_text(page, "new")
        write_text(listed, "new")
    assert (readable([page, listed], DAEMON), readable([page, listed], NOBODY)) == ({page, listed}, {page})


def test_a_group_that_cannot_be_kept_does_not_pass_its_access_to_another(here):
    (own := here / "own").mkdir()
    write_text(page := own / "page", "old")
    for path in (own, page):
        os.chown(path, NOBODY.pw_uid, OPERATORS)
    page.chmod(0o640)
    with acting_as(NOBODY):
        write_text(page, "new")
    assert mode(page) == 0o600


@pytest.mark.parametrize("mask", [0o022, 0o002, 0o000], ids=oct)
@pytest.mark.parametrize("parent", [0o755, 0o2775], ids=oct)
def test_a_folder_from_mkdir_does_not_open_the_store_in_it(here, mask, parent):
    here.chmod(parent)
    with umask(mask):
        (store := here / "store").mkdir()
        run("import", COLLECTION, "--store", store)
    assert readable(everything(store), NOBODY) == {store}


@UMASKS
def test_an_open_store_stays_open(here, mask):
    store = here / "store"
    run("import", here / "january", "--store", store)
    subprocess.run(["find", store, "!", "-name", ".lock", "-exec", "chmod", "o+rX", "{}", "+"], check=True)
    before = {path: mode(path) for path in everything(store)}
    with umask(mask):
        run("import", here / "march", COLLECTION, "--store", store)
    assert {path: mode(path) for path in before} == before
    assert readable(everything(store), NOBODY) == everything(store)
    assert [path for path in everything(store) if mode(path) & 0o002] == []
    expected = jobs_in(store)
    with acting_as(NOBODY):
        assert jobs_in(store) == expected > 2


@UMASKS
@pytest.mark.parametrize("made", [0o2770, 0o770, 0o2775], ids=oct)
def test_operators_share_a_store_that_was_made_for_their_group(here, mask, made):
    (store := here / "store").mkdir()
    os.chown(store, 0, OPERATORS)
    store.chmod(made)
    with umask(mask):
        run("import", here / "january", "--store", store)
        assert jobs_in(store) == 1
        with acting_as(DAEMON, OPERATORS):
            run("import", here / "march", "--store", store)
    with acting_as(NOBODY, OPERATORS):
        assert jobs_in(store) == 2
    assert readable(everything(store), NOBODY) == (everything(store) if made == 0o2775 else set())
    assert (mode(store / "jobs"), mode(store / ".lock")) == (made, 0o660)


@UMASKS
def test_a_default_acl_reaches_new_files(here, mask):
    (store := here / "store").mkdir()
    for kind in ("access", "default"):
        os.setxattr(store, f"system.posix_acl_{kind}", acl(DAEMON))
    with umask(mask):
        run("import", COLLECTION, "--store", store)
        write_text(store / "page.html", "text")
    assert readable(everything(store), DAEMON) == everything(store)
    assert readable(everything(store), NOBODY, 0) == set()


@pytest.mark.parametrize("entered", [0o751, 0o755], ids=oct)
def test_letting_mpi_jobs_in_opens_nothing_that_is_imported_later(here, entered):
    run("import", here / "january", "--store", store := here / "store")
    store.chmod(entered)
    (store / "fallow-store.json").chmod(0o644)
    run("import", COLLECTION, "--store", store)
    assert readable(store.rglob("*"), NOBODY) == {store / "fallow-store.json"}


def test_letting_mpi_jobs_into_a_monitors_store_does_not_open_its_first_import(here):
    (store := here / "store").mkdir(0o755)
    with readable_by("group"), locked_store(store):
        (store / "fallow-store.json").chmod(0o644)
    run("import", COLLECTION, "--store", store)
    assert readable(store.rglob("*"), NOBODY) == {store / "fallow-store.json"}


def test_an_import_by_root_leaves_a_store_to_its_owner(here):
    (store := here / "store").mkdir(0o700)
    os.chown(store, DAEMON.pw_uid, DAEMON.pw_gid)
    run("import", here / "january", "--store", store)
    with acting_as(DAEMON):
        assert run_json("import", here / "march", "--store", store)["total"] == 2
