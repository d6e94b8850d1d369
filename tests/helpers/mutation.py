"""Seeded damage to bytes, of the kinds that trip parsers."""

PIECES = [
    *(bytes([byte]) for byte in b'|,"\n-0[ .:\xff\x00]{}=%\\/#'),
    *(b"", b"99999999999999999999", b"9" * 5000, b"1e400", b"null", b"nan", b"inf", b"-1", b"4000000000"),
    *(b"[" * 5000, "²".encode(), "٣".encode(), b"[1-999]"),
]


def damaged(data, rng):
    for _ in range(rng.choice([1, 3, 20])):
        at = rng.randrange(len(data) + 1) if rng.random() < 0.8 else rng.randrange(min(len(data), 300) + 1)
        data = data[:at] + rng.choice(PIECES) + data[at + rng.choice([0, 1, 1, 4, 30]) :]
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.15 else data
