"""Telling passing faults from lasting ones, and saying what to do about each."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from cocoshard.base.errors import CocoshardError, MissingFileError, StorageError

T = TypeVar("T")

# Seconds between attempts. Short, because s3fs and botocore retry inside each attempt too.
RETRY_DELAYS = (0.1, 0.3, 0.9)

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError)
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "urllib3", "asyncio", "fsspec", "http")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
_UNREACHABLE = ("EndpointConnectionError", "ConnectTimeoutError", "ConnectionRefusedError")


def retrying(operation: Callable[[], T]) -> T:
    """Run an operation that is safe to repeat until it works or has failed a few times."""
    for delay in RETRY_DELAYS:
        try:
            return operation()
        except Exception as error:
            if not _may_pass(error):
                raise
        time.sleep(delay)
    return operation()


@contextmanager
def explained(action: str, name: str) -> Iterator[None]:
    """Turn what a disk or a remote client raises into a `StorageError`."""
    try:
        yield
    except CocoshardError:
        raise
    except Exception as error:
        if not _from_storage(error):
            raise
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        kind = MissingFileError if missing and s3_code(error) != "NoSuchBucket" else StorageError
        raise kind(f"Cannot {action} {name}: {_cause(error)}") from error


def s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _from_storage(error: Exception) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, _LASTING) or type(error).__name__ in _NO_CREDENTIALS:
        return False
    if type(error).__name__ == "ParamValidationError":
        return False
    if isinstance(error, OSError) and error.errno in (*_NO_SPACE, errno.EINVAL):
        return s3_code(error) == "IncompleteBody"
    return _from_storage(error)


def _cause(error: Exception) -> str:
    name = type(error).__name__
    detail = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")[:300]
    if s3_code(error) == "NoSuchBucket":
        return "the bucket does not exist. Check its name, or create it; cocoshard never does."
    if name in _NO_CREDENTIALS:
        return (
            f"no usable credentials ({detail}). Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or pass the storage options key and secret."
        )
    if name in _UNREACHABLE:
        return f"the endpoint is unreachable ({detail}). Check endpoint_url and the network."
    if isinstance(error, PermissionError):
        what = "credentials and their permissions" if s3_code(error) else "permissions"
        return f"access denied ({detail}). Check the {what}."
    if isinstance(error, FileNotFoundError):
        return "it does not exist. Check the path."
    if getattr(error, "errno", None) in _NO_SPACE or "No space left" in detail:
        return f"the disk is full ({detail}). Free some space and run the command again."
    return f"{detail or name}. Run the command again once that is mended."
