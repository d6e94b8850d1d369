"""Which nodes' features meet a job's `--constraint`."""

import re
from collections.abc import Collection, Iterator

_TOKEN = re.compile(r"[&|,!()\[\]]|[^&|,!()\[\]]+")
# Counts and brackets say how a job's nodes must relate to each other, which the model does not follow.
ACROSS_NODES = r"[*\[]"


def meets(constraint: str, features: Collection[str]) -> bool:
    """As in Slurm, operators apply from left to right. A node may lack a feature that only some nodes need."""
    return _value(iter(_TOKEN.findall(constraint.replace(" ", ""))), features, counts="*" in constraint)


def _value(tokens: Iterator[str], features: Collection[str], *, counts: bool) -> bool:
    value, either, negated = True, False, False
    for token in tokens:
        if token in ")]":
            break
        if token in "&,|":
            either = token == "|" or counts
        elif token == "!":
            negated = True
        elif not token.startswith("*"):
            found = _value(tokens, features, counts=counts) if token in "([" else token.partition("*")[0] in features
            value = (value or found != negated) if either else (value and found != negated)
            negated = False
    return value
