"""What went wrong with a store that fsspec reaches, in words for the user, and whether to try again."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hdtrain.errors import UserError

PATIENCE_SECONDS = 120.0

# By name: the libraries that raise these may not be installed.
_NO_KEYS = {"NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound"}
_NO_TRUST = {"SSLError", "SSLCertVerificationError"}
_NO_CONNECTION = {"ConnectionError", "TimeoutError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError"}
_BAD_REPLY = {"IncompleteRead", "IncompleteReadError", "ResponseParserError"}
_BUSY = {408, 429, 500, 502, 503, 504}
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"

log = logging.getLogger(__name__)
T = TypeVar("T")


class StoreError(UserError):
    """Never a fault of the data. One that is `passing` may be gone at the next try."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


def replaced(url: str) -> StoreError:
    return StoreError(f"{url} was replaced while it was read. Run the command again once it is written.")


def has_credentials(url: str) -> bool:
    """A password, a token or a signature. A ? alone is a glob's, and abfs://CONTAINER@ACCOUNT has no secret."""
    return bool(re.search(r"://?[^/@]*:.*@|https?://?[^/]*@|[?#][^/]*=", url))


@contextmanager
def store_errors(url: object) -> Iterator[None]:
    """Around calls of fsspec alone: whatever they raise becomes a StoreError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each store has errors of its own
        raise _explained(str(url), error) from error


def patiently(url: object, call: Callable[[], T]) -> T:
    """Calls fsspec under `store_errors`, and again after a passing failure, for PATIENCE_SECONDS."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.5
    while True:
        try:
            with store_errors(url):
                return call()
        except StoreError as error:
            if not error.passing or time.monotonic() + pause > deadline:
                raise
            log.warning("%s Trying again, for %.0f s more.", error, deadline - time.monotonic())
        time.sleep(pause)
        pause = min(2 * pause, 15)


def _explained(url: str, error: Exception) -> StoreError:
    scheme = url.partition(":")[0]
    is_s3 = scheme in ("s3", "s3a")
    causes = [error, *filter(None, [error.__cause__])]
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    reply = getattr(causes[-1], "response", None)  # botocore's
    reply = reply if isinstance(reply, dict) else {}
    code = reply.get("Error", {}).get("Code")
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") or getattr(causes[-1], "status", None)
    said = (getattr(error, "strerror", None) or str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    said = said.partition(": <")[0]  # aiohttp appends the repr of another error
    keys = _KEYS if is_s3 else "the store's credentials"
    endpoint = "AWS_ENDPOINT_URL" if is_s3 else "the address"

    if isinstance(error, ImportError):
        remedy = "Run: pip install s3fs" if is_s3 else f"{said}."
        return StoreError(f"{url} needs a package that is not installed. {remedy}")
    if "protocol" in said.lower() and isinstance(error, ValueError):
        return StoreError(f"{url}: fsspec knows no scheme {scheme}://. Use one such as s3://, gs:// or file://.")
    if kinds & _NO_KEYS:
        return StoreError(f"{url}: there are no keys for the store ({said}). Set {keys}.")
    if code == "NoSuchBucket":
        return StoreError(f"{url}: there is no such bucket. Check its name, and {endpoint}.")
    if isinstance(error, PermissionError) or status in (401, 403):
        return StoreError(f"{url}: the store refuses access ({said}). Check {keys}, and what they may do there.")
    if "FileExpired" in kinds or status == 412:
        return replaced(url)
    if kinds & _NO_TRUST:
        return StoreError(f"{url}: no secure connection to the store ({said}). Check {endpoint}, and its certificate.")
    if kinds & (_NO_CONNECTION | _BAD_REPLY):
        return StoreError(f"{url}: no connection to the store ({said}). Check the network, and {endpoint}.", True)
    if status in _BUSY or code == "RequestTimeout" or getattr(error, "errno", None) in (errno.EBUSY, errno.ESTALE):
        return StoreError(f"{url}: the store is busy or failing ({said}).", True)
    if isinstance(error, FileNotFoundError):
        return StoreError(f"{url} does not exist.")
    return StoreError(f"{url}: {said}.")
