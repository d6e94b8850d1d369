"""400 MiB that six forked workers share, as a DataLoader's do."""

import os
import time

import numpy as np

shared = np.ones((400 << 20) // 8)
for _ in range(6):
    if not os.fork():
        shared.sum()
        time.sleep(5)
        os._exit(0)
for _ in range(6):
    os.wait()
