"""A program that uses stand-in GPUs. usage: python job.py SECONDS GPU[:WORKLOAD]..."""

import os
import sys
import time

from gpus import Gpus

gpus = Gpus.of_this_process()
for word in sys.argv[2:]:
    index, _, workload = word.partition(":")
    gpus[int(index)].run(os.getpid())
    if workload:
        gpus[int(index)].play(workload)
time.sleep(float(sys.argv[1]))
