"""What counts as idle, both in a store's timeline and in a node's current state."""

# A GPU is idle when each known figure is below its limit. Back-to-back small kernels read 13% busy and 0.4% SM.
IDLE_BUSY_PCT, IDLE_SM_PCT = 1, 0.1
# The longest gap in samples, such as from stale counters, that an idle spell survives. A gap never counts as idle.
HOLE_S = 3
