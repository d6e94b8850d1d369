"""A file of tasks: one shell command on each line."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby, takewhile
from pathlib import Path

from fallow.formats.text.files import decode, read_lines
from fallow.model.errors import InputError

PACK = "fallow pack"
# The kernel's limit on one argument.
_LONGEST_BYTES = 128 * 1024 - 1
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|[^\s&|;<>])+|[&|;<>]+""")
_SETS_UP = re.compile(
    r"(?:cd|pushd|popd|export|unset|set|ulimit|umask|alias|ml|module|(?:conda|mamba|micromamba) activate)(?: .*)?"
    r"|(?:source|\.) (?:\S+|\S*activate .*)|"
)
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<=\s)#.*""")
# What a web page or a word processor puts in place of a space, a hyphen or a quote. A shell takes each as a letter.
_LOOKALIKE = re.compile(
    r"[^\S \t\n\r]|[\u00ad\u200b-\u200f\u2060\ufeff\u201c\u201d\u2018]"
    r"|(?<![^\s=-])[\u2010-\u2015\u2019\u2212]"
)
_SPANS_LINES = re.compile(rb"(?:do|done|then|fi|else|esac)(?:[\s;].*)?|.*;\s*(?:do|then)")


@dataclass(frozen=True)
class Command:
    """`key` stays the same when other lines are added or moved. `script` is what the shell gets."""

    line: int
    key: str
    script: bytes

    @property
    def text(self) -> str:
        return decode(self.script)


def read_commands(path: Path | str, runner: str = PACK) -> list[Command]:
    """Reads the commands. A line that appears twice is run twice. `runner` names the command that will run them."""
    data = read_lines(path)
    if b"\0" in data:
        raise InputError(f"{path} is not text. Give a file with one command on each line.")
    commands, seen = [], Counter[bytes]()
    for line, script in _scripts(data):
        if problem := _problem(script, runner):
            raise InputError(f"{path}, line {line}: {problem}")
        seen[script] += 1
        commands.append(Command(line, hashlib.sha256(b"%d %s" % (seen[script], script)).hexdigest()[:12], script))
    if not commands:
        raise InputError(f"{path} has no commands. Write one on each line, such as: python train.py --lr 0.1")
    return commands


def _scripts(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields (line number, script). A backslash joins lines. A trailing `&` and a lone `wait` are dropped."""
    first, script = 0, b""
    for number, line in enumerate([*data.split(b"\n"), b""], 1):
        if not script and line.lstrip().startswith(b"#"):
            continue
        first, line = first if script else number, line.rstrip()
        if (len(line) - len(line.rstrip(b"\\"))) % 2:
            script += line[:-1]
            continue
        script = (script + line).strip()
        if _words(script)[-1:] == ["&"]:
            script = re.sub(rb"\s*&(?:\s*#.*)?$", b"", script)
        if script not in (b"", b"wait"):
            yield first, script
        script = b""


def _problem(script: bytes, runner: str) -> str | None:
    shown = os.fsdecode(script[:40])
    if len(script) > _LONGEST_BYTES:
        return "the command is longer than 128 KiB, which no shell takes. Put it into a script."
    if runner == PACK and re.search(rb"(?<![\w$])CUDA_VISIBLE_DEVICES=", script):
        return "the command sets CUDA_VISIBLE_DEVICES, but pack chooses its GPU. Set that for `fallow pack` instead."
    text = os.fsdecode(script)
    if found := _LOOKALIKE.search(_QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text)):
        name, before = unicodedata.name(found[0], "control character").lower(), text[: found.start()][-20:]
        return (
            f"the {name} (U+{ord(found[0]):04X}) after {before!r} would be part of a word. Type it again, or quote it."
        )
    words = _words(script)
    if _only_sets_up(words):
        return (
            f"each line has a shell of its own, so {shown!r} would not reach the others. "
            f"Do it before `{runner}`, or join it to each command with &&."
        )
    if _SPANS_LINES.fullmatch(script) or "<<" in words:
        return f"{shown!r} goes on over lines, but each line must be a whole command. Let a loop print them."
    if "&" in words and {"wait", "kill", "pkill"}.isdisjoint(words):
        return "what the command starts with & would be ended with it. End the line with `; wait $!`, or split it."
    return None


def _only_sets_up(words: list[str]) -> bool:
    parts = (part for ends, part in groupby(words, (";", "&&", "||").__contains__) if not ends)
    return all(_SETS_UP.fullmatch(" ".join(dropwhile(re.compile(r"\w+=").match, part))) for part in parts)


def _words(script: bytes) -> list[str]:
    """Splits a script roughly as a shell does: operators are separate words, quotes stay, and a comment is dropped."""
    return list(takewhile(lambda word: not word.startswith("#"), _WORD.findall(os.fsdecode(script))))
