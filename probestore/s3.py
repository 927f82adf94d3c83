"""Requests to S3 through botocore, with retries. Keys are literal, never patterns. Failures raise OSError.

Its errno is EIO if a later retry may succeed, and EINVAL for a rejected request, such as one with wrong credentials.
Credentials, the region and the endpoint come from the usual AWS files and variables.
"""

import errno
import functools
import io
import os
import random
import time
from collections.abc import Buffer, Iterator
from typing import Any

from probestore.errors import InvalidInputError

try:
    import botocore.session
    from botocore import exceptions
    from botocore.config import Config
except ImportError:
    raise InvalidInputError("s3:// addresses need the s3 extra: pip install 'probestore[s3]'") from None

MAX_CONCURRENT_REQUESTS = 32
MAX_ATTEMPTS = 10
BASE_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 15.0
READ_BYTES = 16 << 20

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown", "InternalError"}
_TRANSPORT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
# OSError becomes FileNotFoundError or FileExistsError for the first two.
_ERRNO_BY_CODE = {
    "NoSuchKey": errno.ENOENT,
    "404": errno.ENOENT,  # the reply to HEAD has no body, and so no code
    "PreconditionFailed": errno.EEXIST,
    "InvalidRange": errno.ERANGE,
}


@functools.cache
def _create_client(bucket: str, prefix: str, process_id: int) -> Any:
    """One client for each location and process, because a connection pool does not survive a fork."""
    # botocore's own retries cover neither a 409 nor a truncated body, so `request` does all retrying.
    config = Config(max_pool_connections=MAX_CONCURRENT_REQUESTS, retries={"total_max_attempts": 1})
    return botocore.session.Session().create_client("s3", config=config)


class S3Location:
    """The bucket and key of an s3:// address."""

    def __init__(self, address: str) -> None:
        self.bucket, _, self.key = address.removeprefix("s3://").partition("/")

    def request(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Call a method of the client on the bucket. The response's `Body`, if it has one, is read into bytes."""
        attempt = 1
        while True:
            try:
                client = _create_client(self.bucket, self.key, os.getpid())
                response = getattr(client, operation)(Bucket=self.bucket, **parameters)
                if "Body" in response:
                    response["Body"] = response["Body"].read()
                return response
            except (exceptions.ClientError, exceptions.BotoCoreError) as error:
                if attempt == MAX_ATTEMPTS or not _is_transient(error):
                    code = error.response["Error"].get("Code") if isinstance(error, exceptions.ClientError) else None
                    message = " ".join(str(error).split()) + (f" (after {attempt} attempts)" if attempt > 1 else "")
                    default_errno = errno.EIO if _is_transient(error) else errno.EINVAL
                    raise OSError(_ERRNO_BY_CODE.get(code or "", default_errno), message) from error
            backoff_seconds = min(BASE_BACKOFF_SECONDS * 2 ** (attempt - 1), MAX_BACKOFF_SECONDS)
            time.sleep(backoff_seconds * random.SystemRandom().uniform(0.5, 1))
            attempt += 1

    def read_range(self, key: str, offset: int, byte_count: int) -> bytes:
        """Fewer than `byte_count` bytes only at the end of the object."""
        try:
            return self.request("get_object", Key=key, Range=f"bytes={offset}-{offset + byte_count - 1}")["Body"]
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def iterate_list_pages(self, prefix: str, **parameters: str) -> Iterator[dict[str, Any]]:
        """The responses of `list_objects_v2` for the keys that start with `prefix`."""
        while True:
            yield (page := self.request("list_objects_v2", Prefix=prefix, **parameters))
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def get_size(self, key: str) -> int:
        return self.request("head_object", Key=key)["ContentLength"]


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"].get("HTTPStatusCode")
        return status in _TRANSIENT_STATUSES or error.response["Error"].get("Code") in _TRANSIENT_CODES
    return isinstance(error, _TRANSPORT_ERRORS)


def open_object(address: str) -> io.BufferedReader:
    """An object as a seekable binary file."""
    return io.BufferedReader(_ObjectReader(S3Location(address)), READ_BYTES)


class _ObjectReader(io.RawIOBase):
    def __init__(self, location: S3Location) -> None:
        self._location, self._size, self._offset = location, location.get_size(location.key), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        return self._offset

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        if self._offset >= self._size or not view.nbytes:
            return 0
        data = self._location.read_range(self._location.key, self._offset, view.nbytes)
        view[: len(data)] = data
        self._offset += len(data)
        return len(data)
