"""What every command gets: shared groups of options, progress, and errors as one message."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fallow.cli.common.options import OPTION_GROUPS
from fallow.cli.common.progress import showing_progress
from fallow.cli.common.sampling import sampling
from fallow.model.errors import FallowError
from fallow.monitor.sampling.messages import SamplerOptions

_GROUPS = OPTION_GROUPS | {SamplerOptions: sampling}
_DEBUG = inspect.Parameter(
    "debug",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")],
)


class GroupWithDefault(TyperGroup):
    """Runs its hidden command unless a subcommand is named, as in `pack FILE` beside `pack calibrate`."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        # While the shell completes the next word, it may still become a subcommand.
        is_own = args[0] in self.commands.keys() - {self.name} if args else extra.get("resilient_parsing")
        make = super().make_context if is_own else self.commands[str(self.name)].make_context
        return make(info_name, args, parent, **extra)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        if incomplete.startswith("-"):
            default = self.commands[str(self.name)]
            return default.shell_complete(default.make_context(self.name, [], ctx, resilient_parsing=True), incomplete)
        # The shell offers files only when it is offered nothing, and `pack c` may be the start of `pack commands.txt`.
        names = super().shell_complete(ctx, incomplete)
        files = sorted(Path().glob(f"{incomplete or '[!.]'}*")) if names else []
        return names + [type(names[0])(file.name + os.sep * file.is_dir()) for file in files]


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function as a command. A parameter whose type is in _GROUPS expands to that group's options."""
    own = inspect.signature(function).parameters
    groups = {name: _GROUPS[p.annotation] for name, p in own.items() if _is_group(p)}
    options = {name: parameter for name, parameter in own.items() if name not in groups}
    for build in groups.values():
        options |= inspect.signature(build).parameters

    def command(debug: bool, **values: Any) -> None:
        try:
            built = {
                name: build(**{key: values[key] for key in inspect.signature(build).parameters})
                for name, build in groups.items()
            }
            with showing_progress():
                function(**{name: values[name] for name in own if name not in groups}, **built)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader, such as `head`, has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except typer.Exit:
            raise
        except Exception as error:
            if debug:
                raise
            raise typer.Exit(_explain(error)) from error

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*options.values(), _DEBUG)]
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = function.__doc__
    return command


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and parameter.annotation in _GROUPS


def _explain(error: Exception) -> int:
    from fallow.cli.common.printing import print_error

    if isinstance(error, FallowError):
        print_error(str(error))
        return error.exit_status
    print_error(f"{type(error).__name__}: {error}\nRun the command with --debug to see where.")
    return 1
