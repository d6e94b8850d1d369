"""Output of GPU tools that cannot be read as it is. The error says how to name its columns, or what to log."""

import re

from fallow.formats.base import SNIFFED_BYTES, File, Format
from fallow.formats.samples.gpu_log import ADVICE
from fallow.formats.text.files import decode
from fallow.model.errors import InputError
from fallow.model.jobs.history import History

_PROBLEMS = {
    r"(?m)^\| NVIDIA-SMI |^=+NVSMI LOG|<nvidia_smi_log>|^#.*\bgpu\s+pid\s+type\b|ROCm System Management": (
        f"is a GPU tool's report, which has no series of a GPU's readings. {ADVICE}"
    ),
    r"\A\s*(.*, )?(\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3},|\d+ (MiB|%)(,|\n))": (
        "seems to be an nvidia-smi log without its header. Name its fields as they were given to --query-gpu, as in "
        "--columns timestamp,index,utilization.gpu,memory.used,memory.total,power.draw."
    ),
    r"\A\s*(\d{8},?\s+)?(\d\d:\d\d:\d\d,?\s+)?1?\d(,?[ \t]+(\d{1,6}|-)){5,}\s*\n": (
        "seems to be an `nvidia-smi dmon` log without its header. Name its columns as dmon does, as in "
        "--columns date,time,gpu,pwr,gtemp,mtemp,sm,mem."
    ),
    r"\A\s*GPU +\d+ +(\d|N/A)": (
        "seems to be a `dcgmi dmon` log without its header. Name its columns as dmon does, as in "
        "--columns Entity,GPUTL,SMACT."
    ),
}


def _problem(file: File) -> str | None:
    head = decode(file.lines[:SNIFFED_BYTES])
    found = (problem for sign, problem in _PROBLEMS.items() if re.search(sign, head))
    return None if file.options.columns or "JobID" in head else next(found, None)


def _refuse(file: File) -> History:
    raise InputError(f"{file.name} {_problem(file)}")


FORMAT = Format(910, lambda file: _problem(file) is not None, _refuse)
