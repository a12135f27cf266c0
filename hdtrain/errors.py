"""The one error that the command line shows without a traceback, and what no message may show."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

HIDDEN = "***"

# Each keeps its first group. A URL may have one slash, as pathlib leaves it.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"(https?:/[^\s?]{0,2000}\?|\w:/[^\s?]{0,2000}\?(?=[^\s/]*=))[^\s'\"]*[^\s'\".,;:)\]]",  # a query, not a glob
        r"(\w://[^\s#]{0,2000}#)\w+=[^\s'\"]*",
        r"(\w://?)[^\s/:@]*:\S*(?=@(?!sha256:))",  # user:password@
        r"(\w://|https?:/)[^\s/@]+(?=@(?!sha256:))",  # token@
        r"(\w://(?:hooks\.[^\s/]+|\S{0,200}?/webhook\w*)/)[^\s'\"]+",  # a webhook's path is its key
        r"(^|[\s='\"\[,])[\w.$-]+:[^\s/]+(?=@(?!sha256:)([A-Za-z]|\d+\.\d))",  # user:password@, with no scheme
        r"((?:TOKEN|SECRET|PASS|PASSWORD|_KEY|_PAT|AUTH|CREDENTIALS|_JWT)=|--(?:token|password|api-key)[= ]|Bearer "
        r"|wandb login (?:--\S+ )*)(?:'[^']*'|\"[^\"]*\"|[^\s'\"]+)",
        r"(\b)hf_[A-Za-z0-9]{30,}",
    )
]


def without_secrets(text: str) -> str:
    """Hides what can be told by its form: the credentials and query of a URL, and variables such as HF_TOKEN."""
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


class UserError(Exception):
    """Something the user can put right. The message names the key or file, the value and the remedy."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def prefixed(where: object) -> Iterator[None]:
    """Has an error say which key, file or stage it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def printable(text: str) -> str:
    """For a message that quotes a user's file: escapes and line ends in it must not reach a terminal or a log."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


@cache
def warn_once(message: str) -> None:
    """For what is found again each time that a configuration is composed or checked."""
    logging.getLogger(__name__).warning("%s", message)
