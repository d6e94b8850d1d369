"""Stand-ins for the GPU makers' libraries."""
