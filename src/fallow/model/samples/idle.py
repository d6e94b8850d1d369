"""What counts as idle, in a store's minutes and in a node's present state alike."""

# A GPU is idle when neither figure, where known, reaches these. One small kernel after another reads 13% and 0.4%.
IDLE_BUSY_PCT, IDLE_SM_PCT = 1, 0.1
# A minute may lack a few ticks, as when the counters are stale. Those never count as idle, and more ends a spell.
HOLE_S = 3
