"""JSON from `sacct --json` and slurmrestd (21.08 and later), and lists of flat records."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from fallow.formats.base import SNIFFED_BYTES, File, Format
from fallow.formats.jobs.fields import Dialect
from fallow.formats.jobs.normalise import normalise
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.jobs.steps import with_step_use
from fallow.formats.jobs.tables import read_frame
from fallow.formats.text.files import decode
from fallow.formats.text.header import SURROUNDINGS
from fallow.model.input_guards import check_nesting
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.slurm.ids import array_tasks_from_mask

Record = dict[str, Any]
# JSON may follow a few lines such as a prompt, but a prompt too can start with a bracket.
_JSON_START = re.compile(rb'(?:[^\n"]*\n){0,20}?\s*(?=\{\s*["}]|\[\s*[{\]])')
_NOT_SET = 2**32 - 2
# Each field's JSON path in a reply from the accounting database, and in a reply from the controller.
_PATHS = {
    "job_id_raw": ("job_id", "job_id"),
    "cluster": ("cluster", "cluster"),
    "user": ("user", "user_name"),
    "account": ("account", "account"),
    "partition": ("partition", "partition"),
    "qos": ("qos", "qos"),
    "name": ("name", "name"),
    "submit": ("time.submission", "submit_time"),
    "eligible": ("time.eligible", "eligible_time"),
    "start": ("time.start", "start_time"),
    "end": ("time.end", "end_time"),
    "run_s": ("time.elapsed", ""),
    "suspended_s": ("time.suspended", ""),
    "time_limit_min": ("time.limit", "time_limit"),
    "node_list": ("nodes", "nodes"),
    "nodes": ("allocation_nodes", "node_count"),
    "req_cpus": ("required.CPUs", "cpus"),
    "priority": ("priority", "priority"),
    "reservation": ("reservation.name", "resv_name"),
    "constraints": ("constraints", "features"),
    "submit_line": ("submit_line", "submit_line"),
    "alloc_tres": ("tres.allocated", "tres_alloc_str"),
    "req_tres": ("tres.requested", "tres_req_str"),
    "state": ("state.current", "job_state"),
    "exclusive": ("exclusive", "exclusive"),
    "admin_comment": ("comment.administrator", "admin_comment"),
}
_ID_PATHS = (
    ("array.job_id", "array.task_id", "array.task", "array.limits.max.running.tasks", "het.job_id", "het.job_offset"),
    ("array_job_id", "array_task_id", "array_task_string", "array_max_tasks", "het_job_id", "het_job_offset"),
)
_ZERO_IS_UNSET = ("submit", "eligible", "start", "end", "reservation")


class _Reply(msgspec.Struct):
    # Jobs are decoded one at a time: with their steps they are some 10 kB each.
    jobs: list[msgspec.Raw] | None = None
    errors: list[Record] | None = None
    meta: Any = None


def _read_json(file: File) -> History:
    data = _without_last_prompt(file.text[_json_start(file) :])
    rejected_rows, options = RejectedRows(file.name, place="job"), file.options
    try:
        check_nesting(data)
        records, version = _records(decode(data), rejected_rows)
        options = replace(options, slurm_version=version or options.slurm_version)
        first = msgspec.json.decode(records[0]) if records else {"time": {}}
        if isinstance(first, dict) and (isinstance(first.get("time"), dict) or "tres_req_str" in first):
            return _read_slurm_jobs(records, rejected_rows, options)
        return _read_flat([msgspec.json.decode(record, type=Record) for record in records], rejected_rows, options)
    except msgspec.DecodeError as error:
        raise rejected_rows.error(f"not a valid JSON job log: {error}. If it was cut short, save it again.") from error


def _records(text: str, rejected_rows: RejectedRows) -> tuple[list[msgspec.Raw], str | None]:
    """The jobs, and the version of Slurm if the replies agree on one."""
    if text.lstrip().startswith("["):
        return msgspec.json.decode(text, type=list[msgspec.Raw]), None
    # Replies may be joined one after another, as may flat records.
    records, releases = list[msgspec.Raw](), set[str]()
    for document in msgspec.json.Decoder(msgspec.Raw).decode_lines(text):
        reply = msgspec.json.decode(document, type=_Reply)
        problems = [str(error.get("description") or error.get("error")) for error in reply.errors or []]
        if problems and not reply.jobs:
            raise rejected_rows.error(f"Slurm answered with an error: {'; '.join(problems)}")
        if problems:
            rejected_rows.warn("Slurm reported errors with this reply, so it may be incomplete.", *problems[:3])
        if reply.jobs is None and reply.errors is not None:
            advice = "Save one with: sacct -a -D --json -S now-30days"
            raise rejected_rows.error(f"this reply from Slurm has no list of jobs. {advice}")
        records += [document] if reply.jobs is None else reply.jobs
        releases.add(str(_get(reply.meta, "slurm.release") or _get(reply.meta, "Slurm.release")))
    version = re.match(r"[0-9]{2}\.[0-9]{2}\.[0-9]+", releases.pop()) if len(releases) == 1 else None
    return records, version[0] if version else None


def _read_flat(records: list[Record], rejected_rows: RejectedRows, options: ReadOptions) -> History:
    def text(value: object) -> str | None:
        if isinstance(value, list):
            return ",".join(map(str, value))
        return None if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")

    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: pl.Series([text(record.get(name)) for record in records], dtype=pl.String) for name in names}
    return read_frame(pl.DataFrame(columns), rejected_rows, options)


def _read_slurm_jobs(records: list[msgspec.Raw], rejected_rows: RejectedRows, options: ReadOptions) -> History:
    rows = []
    live = False
    for number, record in enumerate(records, 1):
        try:
            job = msgspec.json.decode(record, type=Record)
            fields = _fields(job)
            rows += [
                {"line": number, **fields},
                *({"line": number, **_step_fields(fields["job_id"], step)} for step in job.get("steps") or ()),
            ]
            live |= "time" not in job
        except (msgspec.ValidationError, TypeError, ValueError, KeyError) as error:
            rejected_rows.reject([(number, f"is not a job as Slurm writes one ({error})")])
    if live:
        text = "This is the controller's queue, which forgets jobs minutes after they end. For history use sacct."
        rejected_rows.warn(text)
    names = (
        *_PATHS,
        "job_id",
        "exit_code",
        "cpu_time_s",
        "tres_usage",
        "max_rss",
        "tasks",
        *("alloc_gres", "req_gres") * live,
    )
    table = pl.DataFrame(rows, {"line": pl.Int64(), **dict.fromkeys(names, pl.String())})
    table = with_step_use(table).drop_nulls("job_id_raw").drop("tres_usage", "max_rss", "tasks")
    return normalise(table, Dialect(from_slurm=True), rejected_rows, options)


def _fields(job: Record) -> dict[str, str | None]:
    side = int("time" not in job)
    values = {name: _get(job, paths[side]) for name, paths in _PATHS.items()}
    if values["job_id_raw"] is None:
        raise ValueError("it has no job_id")
    values |= {name: None for name in _ZERO_IS_UNSET if not values[name]}
    if isinstance(values["state"], list):
        values["state"] = _main_state(values["state"])
    for name in ("alloc_tres", "req_tres"):
        if isinstance(values[name], list):
            values[name] = _tres_text(values[name])
    values["user"] = values["user"] or _get(job, "association.user")
    values["job_id"] = _printed_id(job, _ID_PATHS[side])
    values["exit_code"] = _exit_code(job)
    if isinstance(values["exclusive"], list):
        values["exclusive"] = next(iter(values["exclusive"]), None)
    if side:
        # The controller knows a job's GPUs even where accounting does not track them.
        values["alloc_gres"] = ",".join(job.get("gres_detail") or ()) or _get(job, "tres_per_job")
        values["req_gres"] = _get(job, "tres_per_node")
    else:
        seconds, microseconds = (_get(job, path) or 0 for path in ("time.total.seconds", "time.total.microseconds"))
        values["cpu_time_s"] = round(seconds + microseconds / 1e6)
    return {name: None if value is None else str(value) for name, value in values.items()}


def _get(job: Record, path: str) -> Any:
    """The value at a dotted path. From 23.02 numbers are wrapped as {set, infinite, number}."""
    value: Any = job
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, dict) and "number" in value:
        value = value["number"] if value.get("set", True) and not value.get("infinite") else None
    unset = isinstance(value, int) and (value < 0 or value in (_NOT_SET, _NOT_SET + 1))
    return None if unset or value == "" else value


def _main_state(flags: list[str]) -> str | None:
    """The state as sacct prints it: REQUEUED, RESIZING or REVOKED if so flagged, else the base state (the first)."""
    return next((flag for flag in ("REQUEUED", "RESIZING", "REVOKED") if flag in flags), flags[0] if flags else None)


def _tres_text(items: Iterable[Record]) -> str:
    amounts = {"/".join(filter(None, (item["type"], item.get("name")))): item.get("count") for item in items}
    known = (f"{name}={count}" for name, count in amounts.items() if count is not None and 0 <= count < 2**63 - 2)
    return ",".join(known)


def _step_fields(job_id: str | None, step: Record) -> dict[str, str | None]:
    """A step's row, as sacct prints it. The JSON calls TRESUsageInTot `tres.requested.total`."""
    name = str(_get(step, "step.id.step_id") or _get(step, "step.id")).rpartition(".")[2]
    largest = [item.get("count") for item in _get(step, "tres.requested.max") or () if item["type"] == "mem"]
    values = {
        "job_id": f"{job_id}.{name if name in ('batch', 'extern', 'interactive') else 0}",
        "tres_usage": _tres_text(_get(step, "tres.requested.total") or ()),
        "max_rss": next(iter(largest), None),
        "state": _main_state(state) if isinstance(state := step.get("state"), list) else state,
        "tasks": _get(step, "tasks.count"),
        "nodes": _get(step, "nodes.count"),
    }
    return {name: None if value is None else str(value) for name, value in values.items()}


def _printed_id(job: Record, paths: tuple[str, ...]) -> str:
    array_id, task, tasks, throttle, het_id, offset = (_get(job, path) for path in paths)
    if array_id and tasks:
        if str(tasks).startswith("0x"):
            tasks = array_tasks_from_mask(tasks) + (f"%{throttle}" if throttle else "")
        return f"{array_id}_[{tasks}]"
    if array_id and task is not None:
        return f"{array_id}_{task}"
    return f"{het_id}+{offset or 0}" if het_id else str(_get(job, "job_id"))


def _exit_code(job: Record) -> str | None:
    code = _get(job, "exit_code.return_code")
    signal = _get(job, "exit_code.signal.id") or _get(job, "exit_code.signal.signal_id")
    return None if code is None and signal is None else f"{code or 0}:{signal or 0}"


def _json_start(file: File) -> int | None:
    head = file.text[:SNIFFED_BYTES]
    start = _JSON_START.match(head)
    return start.end() if start and head.count(b"|", 0, start.end()) < 3 else None


def _without_last_prompt(data: bytes) -> bytes:
    rest, _, last = data.rstrip().rpartition(b"\n")
    return rest if SURROUNDINGS.match(decode(last[:200])) else data


FORMAT = Format(100, lambda file: _json_start(file) is not None, _read_json)
