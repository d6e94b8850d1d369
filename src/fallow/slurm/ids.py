"""Job ids and states, as Slurm prints them."""

import re

# `4`, `4_0`, `7+1`, `36_[1-100:3%2]`, each perhaps with a step: `4.batch`.
JOB_ID = r"[0-9]+(?:_[0-9]+|_\[[^\]\n]*\]?|\+[0-9]+)?"
STEP_ID = JOB_ID + r"\.[0-9A-Za-z_+]+"

# The highest index that Slurm's MaxArraySize can allow.
MOST_TASK = 4_000_000

STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "CONFIGURING", "DEADLINE", "FAILED", "NODE_FAIL",
    "OUT_OF_MEMORY", "PENDING", "PREEMPTED", "REQUEUED", "RESIZING", "REVOKED", "RUNNING", "SUSPENDED", "TIMEOUT",
)  # fmt: skip
_SPELLINGS = {
    "BF": "BOOT_FAIL", "CA": "CANCELLED", "CD": "COMPLETED", "DL": "DEADLINE", "F": "FAILED", "NF": "NODE_FAIL",
    "OOM": "OUT_OF_MEMORY", "PD": "PENDING", "PR": "PREEMPTED", "R": "RUNNING", "RQ": "REQUEUED", "S": "SUSPENDED",
    "TO": "TIMEOUT", "CANCELED": "CANCELLED", "KILLED": "CANCELLED", "PASS": "COMPLETED", "SUCCESS": "COMPLETED",
    "SUCCEEDED": "COMPLETED", "DONE": "COMPLETED", "TIMED_OUT": "TIMEOUT", "QUEUED": "PENDING",
}  # fmt: skip
# A job, one task of an array, or one part of a heterogeneous job.
ONE_JOB = "^[0-9]+([_+][0-9]+)?$"


def is_number(text: str) -> bool:
    """Whether `text` could be one of Slurm's 32-bit numbers. A job can put anything in its environment."""
    return len(text) <= 10 and text.isascii() and text.isdecimal()


def parse_state(text: str) -> str:
    """`CANCELLED by 64030`, `CANCELLED+` and `CA` are all CANCELLED. An unknown state is kept, in capitals."""
    state = re.sub(r"[\s-]+", "_", re.sub(r"\s+BY\b.*", "", text.strip().upper()))
    if state.endswith("+"):
        stem = state.rstrip("+_")
        return next((known for known in STATES if known.startswith(stem) or stem.startswith(known)), state)
    return _SPELLINGS.get(state, state)


def count_array_tasks(job_id: str) -> int | None:
    """34 for `36_[1-100:3%2]`. None if Slurm cut the list short. Raises ValueError for an index past MOST_TASK."""
    if any(len(task) > 7 or int(task) > MOST_TASK for task in re.findall(r"(?<=[\[,-])[0-9]+", job_id)):
        raise ValueError(f"has tasks past {MOST_TASK:,}")
    listed = re.fullmatch(r"\d+_\[([\d,:-]+)(?:%\d+)?\]", job_id)
    spans = [re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", span) for span in listed[1].split(",")] if listed else []
    if not spans or not all(spans):
        return None
    return sum(max(0, (int(span[2] or span[1]) - int(span[1])) // int(span[3] or 1) + 1) for span in spans if span)


def array_tasks_from_mask(mask: str) -> str:
    """The task list, as sacct prints it, for the hexadecimal mask that some JSON versions give."""
    if int(mask, 16).bit_length() > MOST_TASK + 1:
        raise ValueError(f"it has tasks past {MOST_TASK:,}")
    tasks = [task for task, bit in enumerate(reversed(bin(int(mask, 16))[2:])) if bit == "1"]
    step = tasks[1] - tasks[0] if len(tasks) > 2 else 1
    if step > 1 and tasks == list(range(tasks[0], tasks[-1] + 1, step)):
        return f"{tasks[0]}-{tasks[-1]}:{step}"
    present = set(tasks)
    firsts = [task for task in tasks if task - 1 not in present]
    lasts = [task for task in tasks if task + 1 not in present]
    spans = zip(firsts, lasts, strict=True)
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)
