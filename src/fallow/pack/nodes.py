"""Starting a worker on each node of a Slurm job. srun passes its input on to all: first the sweep, and then signals."""

import os
import pickle
import re
import secrets
import select
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import msgspec

from fallow.formats.commands import Command
from fallow.model.errors import FallowError, attempting
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.units import counted
from fallow.monitor.options import this_node
from fallow.monitor.sampling.supervisor import python_command
from fallow.monitor.watch.command import starting_environment
from fallow.monitor.watch.tasks import is_in_step, task_of
from fallow.pack.journal import Journal
from fallow.pack.options import PackOptions
from fallow.pack.results import Share
from fallow.pack.signals import catching_signals
from fallow.pack.sweep import is_over, work_on
from fallow.sharing.pairs import Pair
from fallow.slurm.ids import is_number
from fallow.system.shell import variables_of

# The job's layout of tasks would give a worker only one task's share of its node.
_PER_TASK = re.compile(rb"(SLURM|SRUN)_(NTASKS.*|NPROCS|(CPUS|GPUS|TRES)_PER_TASK|(GPU|TRES)_BIND|EXACT|DISTRIBUTION)")
_SURVIVING = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0")
_LOOK_EVERY_S = 2


def nodes_to_use(
    commands: Sequence[Command], variables: Mapping[str, str], options: PackOptions
) -> tuple[int, list[Notice]]:
    """How many workers to start with srun, or 1 to work here; and why a job's other nodes are left idle."""
    count = int(text) if is_number(text := variables.get("SLURM_JOB_NUM_NODES", "")) else 1
    if count < 2 or options.this_node or task_of(variables):
        return 1, []
    only = f"The job has {count} nodes, but only this one was used"
    if is_in_step(variables):
        return 1, [Notice("warning", f"{only}. Start pack from the job's script, without srun.")]
    if any(re.search(rb"(?<![\w-])(srun|mpirun|mpiexec)\s", command.script) for command in commands):
        return 1, [Notice("warning", f"{only}, because the commands start steps of their own.")]
    return count, []


def work_on_nodes(
    count: int,
    commands: Sequence[Command],
    journal: Journal,
    options: PackOptions,
    environment: Mapping[bytes, bytes],
    pairs: Sequence[Pair],
) -> list[Share]:
    """Raises FallowError if no worker could do anything."""
    with attempting(f"write to {journal.folder}", "Name another folder with --logs."):
        (results := journal.folder.absolute() / f".results-{secrets.token_hex(4)}").mkdir(parents=True)
    layout = f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none", "--mpi=none"
    words = ["srun", *layout, *_all_gpus(variables_of(environment)), *_SURVIVING]
    words += ["--export=ALL", "--input=all", "--job-name=fallow-pack"]
    variables = {name: value for name, value in environment.items() if not _PER_TASK.fullmatch(name)}
    with catching_signals() as signals:
        with attempting("run srun", "To use only this node, add --this-node.", kind=FallowError):
            # In a session of its own, since srun would answer a Ctrl-C itself.
            srun = subprocess.Popen(
                [*words, *python_command(__name__)], env=variables, stdin=subprocess.PIPE, start_new_session=True
            )
        with suppress(BrokenPipeError), srun:
            assert srun.stdin
            with suppress(BrokenPipeError):
                pickle.dump((results, commands, journal.folder, options, pairs), srun.stdin)
                srun.stdin.flush()
            while srun.poll() is None:
                _tell(commands, journal, options, count)
                select.select([signals.wake], [], [], _LOOK_EVERY_S)
                passed = len(signals.received)
                signals.take()
                with suppress(BrokenPipeError):
                    os.write(srun.stdin.fileno(), bytes(signals.received[passed:]))
    shares = _collected(results, count, srun.returncode, is_stopped=bool(signals.received))
    return [Share(signal=signal.Signals(signals.received[0]).name), *shares] if signals.received else shares


def _all_gpus(variables: Mapping[str, str]) -> list[str]:
    """A step that names no GPUs inherits the job's request. If that is for each task, a worker would get too few."""
    per_task = f"gres/gpu:{variables.get('SLURM_GPUS_PER_TASK', '')},{variables.get('SLURM_TRES_PER_TASK', '')}"
    each = re.search(r"gres[/:]gpu(?::[^,]+)?[:=]([0-9]+)(?:,|$)", per_task)
    nodes = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", variables.get("SLURM_TASKS_PER_NODE", ""))
    tasks = sum(int(on_each) * int(times or 1) for on_each, times in nodes)
    return [f"--gpus={int(each[1]) * tasks}"] if each and tasks else []


def _collected(results: Path, count: int, status: int, *, is_stopped: bool) -> list[Share]:
    shares, errors = [], list[str]()
    for path in sorted(results.iterdir()):
        with suppress(ValueError):
            found = msgspec.json.decode(path.read_bytes(), type=Share | str)
            shares += [found] if isinstance(found, Share) else []
            errors += [found] if isinstance(found, str) else []
        path.unlink()
    results.rmdir()
    if not (shares or is_stopped):
        raise FallowError(
            "\n".join(errors) or f"srun ended with status {status}. To use only this node, add --this-node."
        )
    notices = [Notice("warning", "Some nodes could not take part.", tuple(errors))] if errors else []
    if (lost := count - len(shares) - len(errors)) and not is_stopped:
        notices.append(
            Notice(
                "warning", f"{counted(lost, 'worker')} ended early, and the others took over the unfinished commands."
            )
        )
    # Without all workers' runs, the time in turn cannot be told.
    return [*(replace(own, works_s=()) if lost or errors else own for own in shares), Share(notices=tuple(notices))]


def _tell(commands: Sequence[Command], journal: Journal, options: PackOptions, count: int) -> None:
    # A closed terminal, or a file system's passing fault, must not stop the work.
    with suppress(OSError, FallowError):
        journal.refresh()
        ended = sum(is_over(journal.last(command.key), options) for command in commands)
        report_progress(f"{ended} of {len(commands)} ended, on {count} nodes", ended / len(commands))


def _pass_signals(stream: IO[bytes]) -> None:
    """The end of the input means that the call was killed."""
    for number in iter(lambda: stream.read(1), b""):
        os.kill(os.getpid(), number[0])
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    stream = open(0, "rb", closefd=False)  # noqa: SIM115
    results, commands, folder, options, pairs = pickle.load(stream)
    found: Share | str
    try:
        listen = threading.Thread(target=_pass_signals, args=[stream], daemon=True).start
        found = work_on(commands, folder, options, starting_environment(), pairs, listen)
    except FallowError as error:
        found = f"{this_node()}: {error}"
    (results / secrets.token_hex(8)).write_bytes(msgspec.json.encode(found))
    # The thread that reads the input would hold up the interpreter's exit.
    os._exit(0)


if __name__ == "__main__":
    _main()
