"""The portal's index of a store: every job with its figures, and sums for each day. It is a cache, made in parts."""
