"""Pieces of the cases for the Slurm model that are worked out by hand, in minutes."""

from helpers.support import sacct_row

MINUTE = 60
NODE = "NodeName=n1 CPUs=32 Gres=gpu:4\n"
MULTIFACTOR = "PriorityType=priority/multifactor\n"


def job(number, at, minutes, gpus, limit=None, **changes):
    return sacct_row(number, at * MINUTE, 0, minutes * MINUTE, gpus, TimelimitRaw=limit or minutes, **changes)
