"""sacct's fields, and the commands that ask for them."""

import secrets
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from fallow.slurm.submit_line import read_submit_line

DELIMITER = "\x1f"
SLICE = timedelta(days=7)

# The command that messages and the docs give for saving a log by hand.
SAVE_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -D -X -P -S now-30days -o JobID,JobIDRaw,Cluster,User,Account,Partition,QOS,State,"
    "Submit,Eligible,Start,End,ElapsedRaw,Timelimit,Constraints,Priority,Reservation,NodeList,ReqTRES,AllocTRES,JobName"
)

# Free text comes last. A collection keeps more than the job table uses, because it cannot be asked again.
_WANTED = (
    "JobID JobIDRaw SLUID Cluster User Account Partition QOS State ExitCode Submit Eligible Start End ElapsedRaw "
    "Suspended Timelimit Priority Reason Flags Reservation NodeList NNodes AllocCPUS ReqCPUS ReqMem ReqTRES AllocTRES "
    "Exclusive NTasks TotalCPU MaxRSS TRESUsageInTot SubmitLine Constraints AdminComment JobName"
).split()
_FIELDS_BY_WIDTH = {
    6: "GID QOSRAW UID",
    7: "AssocID",
    8: "ExitCode MaxPages NNodes NTasks ReqCPUS ReqNodes ReservationId Restarts",
    9: "Group Layout User",
    10: "Account AllocCPUS AllocNodes AllocTRES AveCPU AveCPUFreq AvePages AveRSS AveVMSize Cluster CPUTime CPUTimeRAW "
    "DBIndex Elapsed ElapsedRaw FailedNode JobName Licenses MaxRSS MaxRSSNode MaxRSSTask MaxVMSize MinCPU MinCPUNode "
    "MinCPUTask NCPUS Partition Planned PlannedCPU PlannedCPURAW Priority QOS QOSREQ ReqCPUFreq ReqMem ReqTRES "
    "Reserved ResvCPU ResvCPURAW State Suspended SystemCPU Timelimit TimelimitRaw TotalCPU UserCPU WCKey WCKeyID",
    12: "AllocGRES JobID JobIDRaw MaxDiskRead MaxDiskWrite MaxPagesNode McsLabel ReqGRES",
    13: "ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin",
    14: "AveDiskRead AveDiskWrite Comment ConsumedEnergy Exclusive Extra MaxPagesTask MaxVMSizeNode MaxVMSizeTask "
    "OverSubscribe SLUID TRESUsageInAve TRESUsageInMax TRESUsageInMin TRESUsageInTot",
    15: "AdminComment DerivedExitCode MaxDiskReadNode MaxDiskReadTask NodeList SystemComment TRESUsageOutAve "
    "TRESUsageOutMax TRESUsageOutMin TRESUsageOutTot",
    16: "BlockID MaxDiskWriteNode MaxDiskWriteTask",
    17: "ConsumedEnergyRaw",
    18: "TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMinNode TRESUsageInMinTask",
    19: "Constraints Container Eligible End Flags Start Submit TRESUsageOutMaxNode TRESUsageOutMaxTask "
    "TRESUsageOutMinNode TRESUsageOutMinTask",
    20: "Reservation StdErr StdIn StdOut SubmitLine WorkDir",
    22: "Reason",
}
# Every field, in lower case, with its width in the default fixed-width output.
WIDTHS = {name.lower(): width for width, names in _FIELDS_BY_WIDTH.items() for name in names.split()}


class Query:
    """The commands that ask one sacct for jobs, given the fields that it offers. They are run with TZ=UTC."""

    def __init__(self, offered: Collection[str]) -> None:
        # One unknown field fails the whole call.
        known = {name.lower() for name in offered}
        self._fields = [name for name in _WANTED if name.lower() in known]
        # Users' text can hold any fixed delimiter, and then a part of a command line could pass for another field.
        self._delimiter = DELIMITER + secrets.token_hex(3)

    def periods(self, since: datetime, until: datetime) -> Iterator[list[str]]:
        """One command for each slice of the period. Long queries strain slurmdbd."""
        while since < until:
            slice_end = min(since + SLICE, until)
            yield self._command("-S", slurm_time(since), "-E", slurm_time(slice_end))
            since = slice_end

    def jobs(self, job_ids: list[str]) -> Iterator[list[str]]:
        for first in range(0, len(job_ids), 500):
            yield self._command("-j", ",".join(job_ids[first : first + 500]))

    def without_commands(self, reply: bytes) -> bytes:
        """The reply with DELIMITER between fields, and with SubmitLine cut down to what bears on scheduling."""
        cells = reply.split(self._delimiter.encode())
        if "SubmitLine" in self._fields:
            lines = slice(self._fields.index("SubmitLine"), None, len(self._fields))
            cells[lines] = map(_condensed, cells[lines])
        return DELIMITER.encode().join(cells)

    def _command(self, *selection: str) -> list[str]:
        # With -p, a delimiter also marks the end of the last field.
        # Without --local, FederationParameters=fed_display adds the jobs of the federation's other clusters.
        options = ["--local", "-a", "-D", "-p", "--noconvert", f"--delimiter={self._delimiter}"]
        return ["sacct", *options, "-o", ",".join(self._fields), *selection]


def slurm_time(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S")


@lru_cache(1024)
def _condensed(line: bytes) -> bytes:
    found = read_submit_line(line.decode(errors="replace"))
    return found.line().encode() if found else line * (line == b"SubmitLine")
