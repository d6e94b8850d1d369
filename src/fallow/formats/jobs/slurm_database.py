"""An export of the job table in Slurm's own database, which has numbers where sacct prints words."""

import re

import polars as pl

from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.model.options import ReadOptions

GPU_TRES = "gpu_tres"
_STATES = (
    "PENDING", "RUNNING", "SUSPENDED", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED",
    "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY",
)  # fmt: skip
_STATE_FLAGS = {"REQUEUED": 1 << 10, "RESIZING": 1 << 13, "REVOKED": 1 << 19}
# Every site has these numbers. Its own resources, GPUs among them, are numbered from 1001 in the order it added them.
_TRES = {1: "cpu", 2: "mem", 4: "node", 5: "billing"}
_FIRST_OWN_TRES, _MOST_GPUS_A_NODE = 1001, 16
_PER_CPU, _NOT_SET = 2**63, 2**32 - 2


def in_sacct_notation(table: pl.DataFrame, rejected_rows: RejectedRows, options: ReadOptions) -> pl.DataFrame:
    """Rewrites the table's text as sacct would have printed it. A value that is no number stays as it is."""

    def number(name: str) -> pl.Expr:
        return pl.col(name).str.strip_chars().str.strip_suffix(".0").cast(pl.UInt64, strict=False)

    table = table.with_columns(pl.col(pl.String).replace({"\\N": None, "NULL": None}))
    state, status, memory = number("state"), number("exit_code"), number("req_mem")
    flags = (pl.when((state & bit) > 0).then(pl.lit(name)) for name, bit in _STATE_FLAGS.items())
    written = {
        "state": pl.coalesce(*flags, (state % 256).replace_strict(dict(enumerate(_STATES)), default=None), "state"),
        "exit_code": pl.when(status < 2**16).then(pl.format("{}:{}", status // 256, status % 128)),
        # Saved as a float, an amount for each CPU is lost beside its flag. The TRES have the job's memory too.
        "req_mem": pl.when(memory >= _PER_CPU)
        .then(pl.format("{}c", memory - _PER_CPU))
        .otherwise(pl.format("{}n", memory)),
        "node_list": pl.col("node_list").str.replace_all(r"""^\[['"]|['"]\]$|['"]| (?:['"])""", ""),
    }
    for name in ("submit", "eligible", "start", "end"):
        written[name] = pl.when(number(name).is_in([0, _NOT_SET, _NOT_SET + 1])).then(None).otherwise(name)
    table = table.with_columns(**{name: value for name, value in written.items() if name in table.columns})
    if {"job_id", "array_id", "task"} <= set(table.columns):
        as_task = pl.when(number("task") < _NOT_SET, number("array_id") > 0).then(
            pl.format("{}_{}", number("array_id"), number("task"))
        )
        table = table.with_columns(job_id=pl.coalesce(as_task, "job_id"), job_id_raw=number("job_id").cast(pl.String))
    columns = [name for name in ("alloc_tres", "req_tres") if name in table.columns]
    texts = pl.concat(table[name] for name in columns).drop_nulls().unique()
    amounts = {text: _amounts(text) for text in texts if re.match(r"\s*[0-9]+=", text)}
    gpu_ids = _gpu_ids(list(amounts.values()), rejected_rows, options.mapping.get(GPU_TRES))
    named = {text: _named(found, gpu_ids) for text, found in amounts.items()}
    return table.with_columns(pl.col(columns).replace(named))


def _amounts(text: str) -> dict[int, int]:
    pairs = re.findall(r"\b([0-9]{1,9})=([0-9]{1,15})\b", text)
    return {int(key): int(amount) for key, amount in pairs if int(amount)}


def _gpu_ids(amounts: list[dict[int, int]], rejected_rows: RejectedRows, given: str | None) -> set[int]:
    """Which of the site's own resources are GPUs. The export has no names for them, so a guess is said aloud."""
    if given is not None:
        if not re.fullmatch(r"(?i)none|[0-9]{1,9}(\+[0-9]{1,9})*", given):
            raise rejected_rows.error(
                f"--map {GPU_TRES} takes numbers such as 1001 or 1001+1002, or none, not {given!r}."
            )
        named, present = set(map(int, re.findall("[0-9]+", given))), {key for found in amounts for key in found}
        if named and not named & present:
            text = f"No job has the resource {given}, which --map {GPU_TRES} names. Try another number."
            rejected_rows.warn(text, *(str(key) for key in sorted(present) if key >= _FIRST_OWN_TRES))
        return named
    own = [
        {key: count / found.get(4, 1) for key, count in found.items() if key >= _FIRST_OWN_TRES} for found in amounts
    ]
    ids = {key for found in own for key in found}
    likely = ids - {key for found in own for key, each in found.items() if each > _MOST_GPUS_A_NODE}
    held = [some for found in own if (some := {key: found[key] for key in likely & found.keys()})]
    # An untyped count covers the typed ones. Without it, a job has GPUs of one type.
    covering = {key for key in likely if all(some.get(key) == max(some.values()) for some in held)}
    guess = set(sorted(covering)[:1]) or (likely if all(len(some) == 1 for some in held) else set())
    advice = f"`sacctmgr show tres` has the numbers: give --map {GPU_TRES}=NUMBER, or {GPU_TRES}=none"
    if guess:
        taken = " and ".join(map(str, sorted(guess)))
        rejected_rows.warn(f"The export numbers its resources, and {taken} was assumed to count GPUs. {advice}.")
    elif ids:
        rejected_rows.warn(
            f"It is unclear which resource counts GPUs, so none are read. {advice}.", *map(str, sorted(ids))
        )
    return guess


def _named(amounts: dict[int, int], gpu_ids: set[int]) -> str:
    named = [f"{name}={amounts[key]}" for key, name in _TRES.items() if key in amounts]
    gpus = sum(amounts.get(key, 0) for key in gpu_ids)
    return ",".join(named + [f"gres/gpu={gpus}"] * bool(gpus))
