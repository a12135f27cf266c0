"""The one error that the command line shows without a traceback."""

import logging
from functools import cache


class UserError(Exception):
    """Something the user can put right. The message names the key or file, the value and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def printable(text: str) -> str:
    """For a message that quotes a user's file: escapes and line ends in it must not reach a terminal or a log."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


@cache
def warn_once(message: str) -> None:
    """For what is found again each time that a configuration is composed or checked."""
    logging.getLogger(__name__).warning("%s", message)
