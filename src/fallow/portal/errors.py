"""Why a request is not answered."""

from fallow.model.errors import FallowError, InputError


class NotFoundError(InputError):
    """It does not exist, or the viewer may not know that it does."""


class ForbiddenError(InputError):
    """It is for operators."""


class BusyError(FallowError):
    """Asking again later may succeed."""
