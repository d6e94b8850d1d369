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
from fallow.cli.common.printing import print_error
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

    def command(debug: bool, **values: Any) -> None:
        try:
            with showing_progress():
                _call(function, values)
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

    parameters = [option.replace(kind=option.KEYWORD_ONLY) for option in (*_options(function).values(), _DEBUG)]
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = function.__doc__
    return command


def _options(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    options: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        options |= _options(group) if (group := _group_of(parameter)) else {name: parameter}
    return options


def _call(function: Callable[..., object], values: dict[str, Any]) -> object:
    own = inspect.signature(function).parameters.values()
    return function(**{p.name: _call(group, values) if (group := _group_of(p)) else values[p.name] for p in own})


def _group_of(parameter: inspect.Parameter) -> Callable[..., object] | None:
    return _GROUPS.get(parameter.annotation) if isinstance(parameter.annotation, type) else None


def _explain(error: Exception) -> int:
    if isinstance(error, FallowError):
        print_error(str(error))
        return error.exit_status
    print_error(f"{type(error).__name__}: {error}\nRun the command with --debug to see where.")
    return 1
