"""Errors that reach the user as one message: what failed, where, and how to fix it."""


class FallowError(Exception):
    """Something failed that is not the input's fault."""

    exit_status = 1


class InputError(FallowError):
    """Bad input or usage."""

    exit_status = 2
