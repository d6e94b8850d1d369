"""Three kinds of writing to a store that already holds something. Each has its inputs in a folder, beside `store`."""

from datetime import UTC, datetime, timedelta

import fallow
from fallow.ingest.writer import deliver
from fallow.model.samples.records import HostUse
from helpers.standin.segments import as_bytes, header, job, ns, steady
from helpers.support import CAPTURES, HOUR, T0, sacct_row, write_sacct

DAY = 24 * HOUR
START = datetime.fromtimestamp(T0, UTC)
BUSY = {"sm_active_pct": 40, "busy_pct": 100, "memory_used_mib": 9000, "power_w": 360}
# For each table, what tells its rows apart.
KEYS = {
    "jobs": "job_id",
    "outages": "node, start",
    "samples": "node, gpu_uuid, time",
    "host_samples": "node, job_id, time",
    "timeline": "node, gpu_uuid, job_id, start",
    "summaries": "node, gpu_uuid, job_id, start",
}


def segment(spool, start, length=6, node="g1"):
    spool.mkdir(exist_ok=True)
    use = HostUse(f"{start + 1}@{start}", ns(start), ns(start + 5), 1, 1)
    records = header(start=start, node=node), *job(start + 1, start), use, *steady(start, start + length, BUSY)
    (path := spool / f"{start:013}-{start:08x}.spool").write_bytes(as_bytes(*records))
    return path


def gpu_log(path, start, end):
    rows = (f"{START + timedelta(seconds=at):%Y/%m/%d %H:%M:%S}.000, GPU-a, {at % 97} %\n" for at in range(start, end))
    path.write_text("timestamp, uuid, utilization.gpu [%]\n" + "".join(rows))
    return path


def rows(store, table, columns=None):
    def damaged(notice):
        raise AssertionError(notice)

    query = f"SELECT {columns or KEYS[table]} FROM {table} ORDER BY {KEYS[table]}"
    return fallow.query_store(query, store=store, on_notice=damaged).rows()


class Import:
    """It finishes running jobs, dates undated ones, and brings months, down time and overlapping samples."""

    def prepare(self, folder):
        running = [sacct_row(n, submit=n * 9 * DAY, State="RUNNING", End="Unknown") for n in range(1, 6)]
        undated = [{"JobID": n, "Start": T0 + n * 9 * DAY, "End": T0 + n * 9 * DAY + HOUR} for n in (6, 7)]
        first = write_sacct(folder / "running", running), write_sacct(folder / "undated", undated)
        self._add(folder, *first, gpu_log(folder / "first.csv", DAY - 200, DAY - 100))
        write_sacct(folder / "later", [sacct_row(n, submit=n * 9 * DAY) for n in range(1, 12)])
        gpu_log(folder / "second.csv", DAY - 150, DAY + 100)
        gpu_log(folder / "third.csv", DAY + 50, DAY + 150)

    def run(self, folder):
        names = "later", "second.csv", "third.csv"
        self._add(folder, *(folder / name for name in names), CAPTURES / "slurm-24.11/sacctmgr-event.txt")

    finish = run

    def _add(self, folder, *sources):
        fallow.import_history(sources, store=folder / "store", samples=fallow.SampleOptions("g1", "99"))


class Writer:
    def prepare(self, folder):
        segment(folder / "spool", 0)
        self.run(folder)
        for start in (10, DAY - 3, DAY + 10):
            segment(folder / "spool", start)

    def run(self, folder):
        deliver(folder / "spool", folder / "store", "g1", fallow.Keeping(), now=START)

    def finish(self, folder):
        """Periods that were not searched for wait for the next segment."""
        segment(folder / "spool", DAY + 20)
        self.run(folder)


class Expiry:
    def prepare(self, folder):
        for start in range(0, 4 * DAY, DAY // 2):
            segment(folder / "spool", start)
        Writer().run(folder)

    def run(self, folder):
        keeping = fallow.Keeping(raw_s=DAY)
        deliver(folder / "spool", folder / "store", "g1", keeping, now=START + timedelta(days=3, hours=6))

    finish = run


WORK = {"import": Import(), "writer": Writer(), "expiry": Expiry()}
