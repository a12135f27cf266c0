"""The one error that the command line shows without a traceback."""

import logging
from functools import cache


class UserError(Exception):
    """Something the user can put right. The message names the key or file, the value and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@cache
def warn_once(message: str) -> None:
    """For what is found again each time that a configuration is composed or checked."""
    logging.getLogger(__name__).warning("%s", message)
