"""The GPUs stall at regular intervals while data moves over a link."""

import polars as pl

from fallow.analysis.findings.base import LINK_NAMES, Rule, Stall, describe_stall, if_positive
from fallow.config import Thresholds
from fallow.model.units import format_mib


class CommunicationStall(Rule):
    name, order = "communication_stall", 90
    title = "Stalls for communication"
    remedy = (
        "Overlap transfers with compute, or move less and less often: pinned memory, streams, gradient accumulation."
    )

    communication: Stall

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("communication_hours")

    def evidence(self) -> str:
        link, rate = self.communication["transfer"], self.communication["transfer_mib_s"]
        assert link and rate is not None
        return f"{describe_stall(self.communication)}, while {LINK_NAMES[link]} carries {format_mib(rate)}/s."
