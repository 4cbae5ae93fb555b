"""What can go wrong with a value or a file, and the status that a storage failure becomes."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from paradev.status import Code, StatusError, error_for


class UnstorableError(Exception):
    """The format has no form for a value."""


class DamagedFileError(Exception):
    """A file is not a whole checkpoint."""


class ForeignFileError(DamagedFileError):
    """A file has a checkpoint's name, but nothing shows that paradev wrote it."""


class NewerFormatError(Exception):
    """A file needs a later release to read it."""


# Filesystem plugins raise OSError's subclasses without a number, so types are matched too.
_CODES_BY_TYPE: dict[type[Exception], Code] = {
    MemoryError: Code.RESOURCE_EXHAUSTED,
    PermissionError: Code.PERMISSION_DENIED,
    FileNotFoundError: Code.NOT_FOUND,
    FileExistsError: Code.FAILED_PRECONDITION,
    NotADirectoryError: Code.FAILED_PRECONDITION,
    TimeoutError: Code.DEADLINE_EXCEEDED,
}
_CODES_BY_ERRNO: dict[int | None, Code] = {
    errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
    errno.EDQUOT: Code.RESOURCE_EXHAUSTED,
    errno.EFBIG: Code.RESOURCE_EXHAUSTED,
    errno.EROFS: Code.PERMISSION_DENIED,
}


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Turns whatever a filesystem raises into a StatusError that says "cannot `action`"."""
    try:
        yield
    except StatusError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise error_for(_code_of(error), f"cannot {action}: {cause}") from error


def _code_of(error: Exception) -> Code:
    for error_type, code in _CODES_BY_TYPE.items():
        if isinstance(error, error_type):
            return code
    # Never UNAVAILABLE, even for a server that is down: that code tells the caller to shrink.
    return _CODES_BY_ERRNO.get(getattr(error, "errno", None), Code.UNKNOWN)
