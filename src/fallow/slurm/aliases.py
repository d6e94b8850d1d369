"""Aliases for a site's own names, also inside Slurm's notations. Every word not known as Slurm's is replaced."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

from fallow.slurm.hostlist import fold_hosts, hosts_if_valid
from fallow.slurm.vocabulary import GPU_FACTS, GRES, NUMBER, PLAIN_GPU_TYPE, TRES, WORDS

Kind = Literal[
    "user", "group", "account", "partition", "qos", "reservation", "node", "cluster", "feature", "license", "gres",
    "type", "job", "name",
]  # fmt: skip
# Replaces a value that is not in the expected form.
UNREADABLE = "?"
_UNSET = ("", "(null)")
# In slurm.conf's lists these are keywords, but a user or a partition may also be called so.
_KEYWORDS = ("ALL", "N/A", "NONE", "None")
_SLURMS_OWN = {("account", "root"), ("qos", "normal")}
_ANY_CASE = ("qos", "cluster", "license", "gres", "type")
_NUMBER = re.compile(NUMBER)
_WORD = re.compile(r"[^\s,=/()+*~#!%$@^]+")
_COUNT_OR_FEATURE = re.compile(r"(\*[0-9]+\b)|[^&|,\[\]()]+?(?=[&|,\[\]()]|\*[0-9]+\b|\Z)")


class Aliases:
    """Assigns aliases: a name gets the next number of its kind when it is first seen, and keeps it."""

    def __init__(self) -> None:
        self._numbers = defaultdict[Kind, dict[str, int]](dict)
        self._digits: dict[Kind, int] = {}

    def number_first(self, kind: Kind, names: Iterable[str]) -> None:
        """Numbers these names before any others, so that their aliases sort in this order."""
        for name in names:
            self._number(kind, name)
        self._digits[kind] = max(3, len(str(len(self._numbers[kind]))))

    def name(self, kind: Kind, name: str) -> str:
        if name in _UNSET or (kind, name) in _SLURMS_OWN:
            return name
        alias = f"{kind}{self._number(kind, name):0{self._digits.get(kind, 3)}}"
        # Where Slurm does not account for GPUs, "gpu" in a partition's name is the only sign that jobs had any.
        return f"{alias}-gpu" if kind == "partition" and "gpu" in name.lower() else alias

    def names(self, kind: Kind, text: str) -> str:
        return ",".join(self.name(kind, name) for name in text.split(","))

    def choice(self, kind: Kind, text: str) -> str:
        """Anonymises a setting such as `ALL`, `ann,bob` or `-ann`."""
        if text in _KEYWORDS:
            return text
        return re.sub(r"([+-]?)([^,]+)", lambda found: found[1] + self.name(kind, found[2]), text)

    def job_name(self, name: str) -> str:
        """One alias for names that differ only in digits. It counts in letters, as digits would merge the series."""
        number, letters = self._number("job", re.sub("[0-9]+", "#", name)), ""
        while number:
            number, letter = divmod(number - 1, 26)
            letters = chr(ord("a") + letter) + letters
        return f"job-{letters}"

    def hosts(self, text: str) -> str:
        if text in (*_UNSET, "ALL", "None assigned"):
            return text
        return fold_hosts(self.name("node", host) for host in hosts_if_valid(text)) or UNREADABLE

    def features(self, text: str) -> str:
        """Anonymises a list of features, or a constraint such as `[ib*2&(a|b)]`."""
        if text in _UNSET:
            return text
        return _COUNT_OR_FEATURE.sub(lambda found: found[1] or self.name("feature", found[0]), text)

    def gpu_type(self, name: str) -> str:
        """`a100_80gb` stays, and `smith_a100` becomes `type001_a100`."""
        if not name or PLAIN_GPU_TYPE.fullmatch(name.lower()):
            return name
        return "_".join([self.name("type", name), *GPU_FACTS.findall(name.lower())])

    def gres(self, text: str) -> str:
        """Anonymises a node's GRES, such as `gpu:a100:4(S:0-1),scratch:100G`, or a list of GRES names."""
        return text if text in _UNSET else _each(re.sub(r"\([^)]*\)", "", text), self._counted_gres)

    def tres(self, text: str) -> str:
        """Anonymises TRES amounts such as `cpu=4,license/matlab=1`, TRES weights, or a list of TRES names."""

        def item(found: str) -> str:
            name, equals, amount = found.partition("=")
            return self._tres_name(name) + equals + (amount and number(amount))

        return text if text in (*_UNSET, *_KEYWORDS) else _each(text, item)

    def licenses(self, text: str) -> str:
        """Anonymises a list such as `matlab:10,ansys@server:5`."""

        def item(found: str) -> str:
            name, colon, count = found.partition(":")
            return self.name("license", name) + colon + (count and number(count))

        return _each(text, item)

    def words(self, text: str) -> str:
        """Keeps Slurm's words and numbers in a setting such as `bf_continue,bf_window=2880`, and aliases the rest."""

        def word(found: re.Match[str]) -> str:
            is_slurms = all(part in WORDS or _NUMBER.fullmatch(part) for part in found[0].lower().split(":"))
            return found[0] if is_slurms or _NUMBER.fullmatch(found[0]) else self.name("name", found[0])

        return _WORD.sub(word, text)

    def _number(self, kind: Kind, name: str) -> int:
        numbers = self._numbers[kind]
        return numbers.setdefault(name.lower() if kind in _ANY_CASE else name, len(numbers) + 1)

    def _tres_name(self, name: str) -> str:
        kind, slash, rest = name.partition("/")
        if name.lower() in TRES:
            return name
        if slash and kind.lower() == "gres":
            return f"{kind}/{self._gres(rest)}"
        if slash and kind.lower() in ("license", "bb", "fs", "ic"):
            return f"{kind}/{self.name('license' if kind.lower() == 'license' else 'name', rest)}"
        return self.name("name", name)

    def _counted_gres(self, item: str) -> str:
        name, _, count = item.rpartition(":")
        return f"{self._gres(name)}:{count}" if name and _NUMBER.fullmatch(count) else self._gres(item)

    def _gres(self, text: str) -> str:
        name, *types = text.split(":")
        known = name.lower() in GRES
        renamed = self.gpu_type if known else lambda kind: self.name("type", kind)
        parts = (part if part == "no_consume" else renamed(part) for part in types)
        return ":".join([name if known else self.name("gres", name), *parts])


def number(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else UNREADABLE


def _each(text: str, rewrite: Callable[[str], str]) -> str:
    return ",".join(rewrite(item.strip()) for item in text.split(",") if item.strip())
