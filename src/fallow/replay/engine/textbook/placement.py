"""Placements: which of the nodes that have room a job gets."""


class Placement:
    """First fit: nodes in the order in which the cluster lists them. A subclass overrides `score`."""

    def score(self, node: int, left: int) -> int:
        """The node's score, 0 (best) to 2^31; node order breaks ties. `left` is what remains of the first resource."""
        return 0


class BestFit(Placement):
    """The fullest node, which keeps others whole for wide jobs."""

    def score(self, node: int, left: int) -> int:
        return left


class Spread(Placement):
    """The emptiest node."""

    def score(self, node: int, left: int) -> int:
        return 2147483647 - left
