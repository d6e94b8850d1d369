"""How jobs that share a card slow each other, and how a card can be divided."""
