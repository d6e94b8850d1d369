"""fallow pack, and fallow pack calibrate"""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fallow.cli.common.options import FormatOption, OutputFormat, seconds
from fallow.cli.common.printing import print_result
from fallow.cli.common.wrapping import RetryFailed, Summary
from fallow.model.units import counted
from fallow.system.files import check_writable, write_text

_File = Annotated[str, Argument(metavar="FILE", help="One shell command on each line, or - for standard input.")]
_Mps = Annotated[bool, Option("--mps", help="Share through a private MPS server, and not by time-slicing.")]


def pack(
    file: _File,
    *,
    out: Annotated[
        Path | None,
        Option("--logs", metavar="DIR", help="For commands' output and the journal. Default: FILE.pack."),
    ] = None,
    mps: _Mps = False,
    retry_failed: RetryFailed = False,
    max_per_gpu: Annotated[int, Option(metavar="N", help="The most commands on a GPU at once.")] = 32,
    settle: Annotated[
        str, Option(metavar="DURATION", help="Measure a command once its memory is steady so long.")
    ] = "3s",
    gpus_per_command: Annotated[int, Option(metavar="N", help="Give each command so many GPUs to itself.")] = 1,
    this_node: Annotated[bool, Option("--this-node", help="In a job of several nodes, use only this one.")] = False,
    summary: Summary = None,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Run a sweep's commands, as many on each GPU as fit. Run it again to go on after an interruption."""
    from fallow.api.pack import pack_commands
    from fallow.monitor.watch.command import starting_environment
    from fallow.pack.options import PackOptions

    if summary:
        check_writable(summary, [file])
    options = PackOptions(out, mps, retry_failed, max_per_gpu, seconds(settle, "--settle"), gpus_per_command, this_node)
    packed = pack_commands(file, options, environment=starting_environment())

    from fallow.report.pack import packed_summary
    from fallow.report.render.output import as_record, record_json

    if summary:
        write_text(summary, record_json(as_record(packed)))
    # A closed terminal must not change the exit status.
    with suppress(OSError):
        print_result(packed, form, packed_summary(packed), "commands")
        sys.stdout.flush()
    _exit(packed.signal if packed.unfinished else None, failed=bool(packed.failed))


def calibrate(
    file: _File,
    *,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The pairs are added to this file.")] = Path("pairs.csv"),
    mps: _Mps = False,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Measure how your own programs slow each other on one GPU, for the interference model."""
    from fallow.api.pack import calibrate_sharing
    from fallow.monitor.watch.command import starting_environment

    result = calibrate_sharing(file, out=out, mps=mps, environment=starting_environment())

    from fallow.report.pack import pair_table

    text = "No pair was measured.\n"
    if result.pairs:
        text = (
            f"{pair_table(result.pairs)}\nMeasured {counted(len(result.pairs), 'pair')}, and added them to {out}. The "
            f"model's mean error in speed is {result.shipped_error:.2f} as shipped, and {result.fitted_error:.2f} once "
            f"fitted to these same pairs.\n"
            f"To use them, add this to the settings: pairs = {json.dumps(str(out.resolve()))}\n"
        )
    print_result(result, form, text, "pairs")
    sys.stdout.flush()
    _exit(result.signal, failed=not result.pairs)


def _exit(stopped_by: str | None, *, failed: bool) -> None:
    from fallow.monitor.watch.command import exit_like

    if stopped_by or failed:
        sys.exit(exit_like(-signal.Signals[stopped_by]) if stopped_by else 1)
