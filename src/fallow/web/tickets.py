"""Secrets that stand for a user for a while: sign-in links and sessions. They are kept in memory only."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable

_MOST_FOR_A_USER = 20


class Tickets:
    """A ticket is found by its hash, so that the time of a look-up says nothing of any secret."""

    def __init__(self, valid_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.valid_s, self._clock, self._lock = valid_s, clock, threading.Lock()
        self._held = dict[bytes, tuple[str, float]]()

    def issue(self, user: str) -> str:
        """One user's many tickets push out only that user's oldest."""
        secret, now = secrets.token_urlsafe(32), self._clock()
        with self._lock:
            oldest = [key for key, (owner, _) in self._held.items() if owner == user][: 1 - _MOST_FOR_A_USER]
            self._held = {key: held for key, held in self._held.items() if held[1] > now and key not in oldest}
            self._held[_hashed(secret)] = user, now + self.valid_s
        return secret

    def user_of(self, secret: str | None, *, use_up: bool = False) -> str | None:
        with self._lock:
            found = (self._held.pop if use_up else self._held.get)(_hashed(secret or ""), None)
        return found[0] if found and found[1] > self._clock() else None


def _hashed(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
