"""sacct's fields, and the commands that ask for them."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta

DELIMITER = "\x1f"
SLICE = timedelta(days=7)

# The command that messages and the docs give for saving a log by hand.
SAVE_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -D -X -P -S now-30days -o JobID,JobIDRaw,Cluster,User,Account,Partition,QOS,State,"
    "Submit,Eligible,Start,End,ElapsedRaw,Timelimit,NodeList,ReqTRES,AllocTRES,JobName"
)

# Free text comes last. A collection keeps more than the job table uses, because it cannot be asked again.
_WANTED = (
    "JobID JobIDRaw SLUID Cluster User Account Partition QOS State ExitCode Submit Eligible Start End ElapsedRaw "
    "Suspended Timelimit Priority Reason Flags Reservation NodeList NNodes AllocCPUS ReqCPUS ReqMem ReqTRES AllocTRES "
    "TotalCPU MaxRSS TRESUsageInTot Constraints AdminComment JobName"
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


def history_commands(offered: Collection[str], since: datetime, until: datetime) -> Iterator[list[str]]:
    """One command for each slice of the period, to be run with TZ=UTC. Long queries strain slurmdbd."""
    while since < until:
        slice_end = min(since + SLICE, until)
        yield [*_base_command(offered), "-S", slurm_time(since), "-E", slurm_time(slice_end)]
        since = slice_end


def job_commands(offered: Collection[str], job_ids: list[str]) -> Iterator[list[str]]:
    for first in range(0, len(job_ids), 500):
        yield [*_base_command(offered), "-j", ",".join(job_ids[first : first + 500])]


def slurm_time(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S")


def _base_command(offered: Collection[str]) -> list[str]:
    # One unknown field fails the whole call. With -p, a delimiter also marks the end of the last field.
    # Without --local, FederationParameters=fed_display adds the jobs of the federation's other clusters.
    known = {name.lower() for name in offered}
    fields = ",".join(name for name in _WANTED if name.lower() in known)
    return ["sacct", "--local", "-a", "-D", "-p", "--noconvert", f"--delimiter={DELIMITER}", "-o", fields]
