"""A dry run of `make gpu-check`, whose figures mean nothing."""

import os
import re
import subprocess
import sys

from helpers.standin import gpus as standin
from helpers.support import ROOT

CHECK = [sys.executable, ROOT / "bench/gpu_check.py", "--shrink=12"]


def test_every_part_runs_to_its_verdict(node):
    node.add("empty", standin.HOPPER | standin.SUMS | standin.KERNELS)
    path = {"PATH": f"{standin.HERE / 'bin'}:{os.environ['PATH']}"}
    done = subprocess.run(CHECK, env=os.environ | path, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    assert len(re.findall(r"(?m)^ *\d+ s  ", done.stdout)) >= 17 and "Training with few_workers" in done.stdout, (
        done.stdout
    )
    assert re.search(r"With --mps and a client that is killed: 6 done, 1 failed", done.stdout), done.stdout
    assert "overflows memory: 9 of 9 done" in done.stdout, done.stdout


def test_without_a_gpu_nothing_passes(node):
    done = subprocess.run(CHECK, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "no NVIDIA GPU" in done.stderr
