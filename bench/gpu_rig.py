"""What the checks on a real GPU share. Each check yields lines of text, with whether a target was met, or None."""

import json
import os
import subprocess
import sys
from pathlib import Path

LOAD = [sys.executable, str(Path(__file__).with_name("gpu_load.py"))]
FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
# As in a job, where watch samples only the GPUs that are named.
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": FIRST_GPU, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "SLURM_JOB_ID": "1"}


def output_of(command):
    return json.loads(subprocess.check_output(list(map(str, command)), env=ENVIRONMENT))
