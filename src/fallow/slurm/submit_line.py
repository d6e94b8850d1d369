"""What sacct's SubmitLine says about scheduling. The line is unquoted, and lacks the script's `#SBATCH` options."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_PROGRAMS = ("sbatch", "srun", "salloc")
_LONG_NAMES = {"p": "partition", "a": "array", "d": "dependency"}
# The options that take no value, or take one only after `=`. Any other takes the next word.
_SHORT_FLAGS = {"sbatch": "hHkOQsvVW", "srun": "EhHIkKlOQsuvVXZ", "salloc": "hHIkKOQsvV"}
_LONG_FLAGS = """
    bell contiguous disable-status exact exclusive get-user-env hold ignore-pbs immediate kill-on-bad-exit label
    multi-prog nice no-bell no-kill no-requeue no-shell overcommit overlap oversubscribe parsable preserve-env propagate
    pty quiet reboot requeue spread-job test-only unbuffered use-min-nodes verbose wait x11
""".split()
_SPELLED_OUT = (*_LONG_NAMES.values(), *_LONG_FLAGS, "wrap")
_CONDITION = r"(?:singleton|(?:(?:after(?:any|ok|notok|corr|burstbuffer)?|expand):)?[0-9][0-9_+:*]*)"
_PARTITIONS = re.compile(r"[\w.+-]+(?:,[\w.+-]+)+")


class Submission(NamedTuple):
    """`partitions` is set only if there are several. `throttle` is the N of an array's `%N`.

    `requeues` is None if the site's JobRequeue decides.
    """

    partitions: str | None
    throttle: int | None
    dependency: str | None
    exclusive: bool
    requeues: bool | None

    def line(self) -> str:
        """A SubmitLine that says only this."""
        options = {
            f"--partition={self.partitions}": self.partitions,
            f"--array=%{self.throttle}": self.throttle,
            f"--dependency={self.dependency}": self.dependency,
            "--exclusive": self.exclusive,
            "--requeue": self.requeues,
            "--no-requeue": self.requeues is False,
        }
        return " ".join(["sbatch", *(option for option, is_set in options.items() if is_set)])


def read_submit_line(line: str) -> Submission | None:
    """None for a line that is not of one of Slurm's three commands."""
    first, *words = line.split() or [""]
    if (program := first.rpartition("/")[2]) not in _PROGRAMS:
        return None
    given = dict(_options(program, words))
    partitions, dependency = given.get("partition", ""), given.get("dependency", "")
    throttle = re.fullmatch(r"[0-9,:-]*%([0-9]{1,9})", given.get("array", ""))
    return Submission(
        partitions=partitions if _PARTITIONS.fullmatch(partitions) else None,
        throttle=(int(throttle[1]) or None) if throttle else None,
        dependency=dependency if re.fullmatch(f"{_CONDITION}(?:[,?]{_CONDITION})*", dependency) else None,
        # With =user or =mcs, other jobs may still share the nodes.
        exclusive=given.get("exclusive") in ("", "topo"),
        requeues=False if program != "sbatch" or "no-requeue" in given else "requeue" in given or None,
    )


def _options(program: str, words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield (long name, value) up to the script or command, whose own arguments may look like Slurm's."""
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            # Slurm takes any abbreviation that is not ambiguous.
            name = next((whole for whole in _SPELLED_OUT if name and whole.startswith(name)), name)
            takes_next = not equals and name not in _LONG_FLAGS
        elif word.startswith("-"):
            letters = word[1:].lstrip(_SHORT_FLAGS[program])
            name, value = _LONG_NAMES.get(letters[:1], "other"), letters[1:]
            takes_next = len(letters) == 1
        else:
            return
        if name in ("wrap", ""):
            return
        yield name, next(rest, "") if takes_next else value
