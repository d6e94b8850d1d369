"""Commands whose names have two words, on the command line and in the shell's completion."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

_FIRST_WORD = "fallow.first_word"


class Commands(TyperGroup):
    """A name may have two words, and its first may be a command too."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, begun = " ".join(args[:2]), self._begun_by(args[0])
        if begun and ctx.resilient_parsing and len(args) == 1:
            # The word that is being completed may be the rest of a name.
            ctx.meta[_FIRST_WORD] = args[0]
            return None, None, []
        if begun and not {name, args[0]} & self.commands.keys() and not ctx.resilient_parsing:
            choices = "".join(f"\n  fallow {other:<12}  {self.commands[other].help}" for other in begun)
            asks = args[1:] in (["-h"], ["--help"])
            print(f"Choose one of:{choices}", file=sys.stdout if asks else sys.stderr)
            raise typer.Exit(0 if asks else 2)
        return super().resolve_command(ctx, [name, *args[2:]] if name in self.commands else args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """A shell completes one word at a time."""
        first = ctx.meta.get(_FIRST_WORD)
        if first is None:
            items = {item.value.split()[0]: item for item in reversed(super().shell_complete(ctx, incomplete))}
            return [type(item)(word, help=item.help) for word, item in reversed(items.items())]
        command = self.commands.get(first)
        if command and incomplete.startswith("-"):
            return command.shell_complete(command.make_context(first, [], ctx, resilient_parsing=True), incomplete)
        names = super().shell_complete(ctx, f"{first} {incomplete}")
        seconds = [type(item)(item.value.split()[1], help=item.help) for item in names]
        # The shell offers files only when it is offered nothing, and `pack c` may be the start of `pack commands.txt`.
        return seconds + [type(seconds[0])(file) for file in _files(incomplete)] if command and seconds else seconds

    def _begun_by(self, word: str) -> list[str]:
        return [name for name in self.commands if name.startswith(f"{word} ")]


def _files(beginning: str) -> list[str]:
    with suppress(OSError):
        paths = [path for path in Path().iterdir() if path.name.startswith(beginning) and path.name[0] != "."]
        return sorted(path.name + os.sep * path.is_dir() for path in paths)
    return []
