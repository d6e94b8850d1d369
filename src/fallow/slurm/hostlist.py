"""Host lists such as `g[1-2],c1`."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

MAX_HOSTS = 1_000_000
_LIST = re.compile(r"(?:[^\[\]]|\[[0-9,/ -]+\])*+")
# Matches an overlong name or number. The time to expand a list grows with the square of their length.
_TOO_LONG = r"[^\[\],]{256}|[0-9]{31}"
_RANGE = r"([0-9]+)-([0-9]+)(?=[^\[]*\])"


@lru_cache(maxsize=4096)
def expand_hosts(text: str) -> tuple[str, ...]:
    if "[" not in text:
        return tuple(dict.fromkeys(filter(None, text.split(","))))
    if not _LIST.fullmatch(text) or re.search(_TOO_LONG, text):
        raise ValueError(f"{text[:40]!r} is not a host list such as g[01-04,07],c1")
    if sum(_size(pattern) for pattern in re.findall(r"(?:\[[^\]]*\]|[^,])+", text)) > MAX_HOSTS:
        raise ValueError(f"the host list {text[:40]!r} names more than {MAX_HOSTS:,} nodes")
    try:
        return tuple(NodeSet(re.sub(_RANGE, _padded, text), resolver=RESOLVER_NOGROUP))
    except (NodeSetException, AssertionError) as error:
        raise ValueError(f"{text[:40]!r} is not a host list: {error}") from error


def _padded(found: re.Match[str]) -> str:
    """Slurm pads every number of a range to the width of its first, so `001-2` is `001-002`, and `08-100` is valid."""
    first, last, width = found[1], int(found[2]), len(found[1])
    if first[0] == "0" and last >= 10**width:
        return f"{first}-{10**width - 1},{10**width}-{last}"
    return f"{first}-{last:0{width}}"


def fold_hosts(names: Iterable[str]) -> str:
    return str(NodeSet.fromlist(list(names), resolver=RESOLVER_NOGROUP))


def _size(pattern: str) -> int:
    """How many hosts a pattern names. It is counted before expanding, so a mistyped range cannot fill the memory."""
    return math.prod(
        sum(abs(int(last or first) - int(first)) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))
        for ranges in re.findall(r"\[([^\]]*)\]", pattern)
    )


def short_name(host: str) -> str:
    """The host name without its domain, as Slurm names nodes. An IP address is left whole."""
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]


def hosts_if_valid(text: str) -> tuple[str, ...]:
    try:
        return expand_hosts(text)
    except ValueError:
        return ()
