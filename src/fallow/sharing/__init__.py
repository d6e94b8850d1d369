"""How jobs that share a GPU slow each other, and how a GPU can be divided."""
