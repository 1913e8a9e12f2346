"""Whatever goes wrong in seeding is a ForkError, so that the load goes on and says why it is no seed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from rfork.errors import ForkError, Reason, RforkError, first_problem
from rfork.util.log import logger


@contextmanager
def seeding_failures_named() -> Iterator[None]:
    """Give any other exception a reason."""
    try:
        yield
    except RforkError:
        raise
    except ValidationError as error:
        detail = f"it cannot be described to peers: {first_problem(error)}"
        raise ForkError(Reason.UNSUPPORTED_MODEL, detail) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise ForkError(Reason.OUT_OF_DESCRIPTORS, "this process can open no more files") from error
        logger.warning("rfork: seeding failed", exc_info=True)
        reason = Reason.OUT_OF_MEMORY if isinstance(error, MemoryError) else Reason.SEEDING_FAILED
        raise ForkError(reason, repr(error)) from error
