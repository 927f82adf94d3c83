"""A store on S3."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from probestore.s3 import MAX_CONCURRENT_REQUESTS, READ_BYTES, S3Location

UPLOAD_PART_BYTES = 32 << 20
CONCURRENT_UPLOAD_PARTS = 8


class S3Storage:
    read_size_bytes = READ_BYTES
    concurrent_read_count = 8

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._s3 = S3Location(self.location)

    def _get_object_key(self, key: str) -> str:
        return "/".join(filter(None, (self._s3.key, key)))

    def write(self, key: str, buffers: Iterable[bytes | np.ndarray]) -> None:
        bodies = _split_bodies(buffers)
        first_bodies = list(itertools.islice(bodies, 2))
        if len(first_bodies) < 2:
            self.replace(key, b"".join(first_bodies))
        else:
            self._upload_multipart(self._get_object_key(key), itertools.chain(first_bodies, bodies))

    def _upload_multipart(self, object_key: str, bodies: Iterator[bytes]) -> None:
        upload_id = self._s3.request("create_multipart_upload", Key=object_key)["UploadId"]
        upload = {"Key": object_key, "UploadId": upload_id}

        def upload_part(number: int, body: bytes) -> dict[str, Any]:
            response = self._s3.request("upload_part", PartNumber=number, Body=body, **upload)
            return {"PartNumber": number, "ETag": response["ETag"]}

        try:
            parts: list[dict[str, Any]] = []
            with ThreadPoolExecutor(CONCURRENT_UPLOAD_PARTS) as pool:
                while pending := list(itertools.islice(bodies, CONCURRENT_UPLOAD_PARTS)):
                    parts += pool.map(upload_part, itertools.count(len(parts) + 1), pending)
            self._s3.request("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except BaseException:
            with suppress(OSError):
                self._s3.request("abort_multipart_upload", **upload)
            raise

    def flush(self, keys: Sequence[str]) -> None:
        """An object is durable once it is written."""

    def set_if_not_exists(self, key: str, data: bytes) -> None:
        with suppress(FileExistsError):
            self._s3.request("put_object", Key=self._get_object_key(key), Body=data, IfNoneMatch="*")

    def replace(self, key: str, data: bytes) -> None:
        self._s3.request("put_object", Key=self._get_object_key(key), Body=data)

    def read_files(self, keys: Sequence[str]) -> list[bytes | None]:
        def get_object(key: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return self._s3.request("get_object", Key=self._get_object_key(key))["Body"]
            return None

        return _map_concurrently(get_object, keys)

    def read_into(self, key: str, offset: int, buffers: Sequence[np.ndarray]) -> int:
        data = self._s3.read_range(self._get_object_key(key), offset, sum(map(len, buffers)))
        remaining = np.frombuffer(data, np.uint8)
        for buffer in buffers:
            buffer_data, remaining = remaining[: len(buffer)], remaining[len(buffer) :]
            buffer[: len(buffer_data)] = buffer_data
        return len(data)

    def get_size(self, key: str) -> int:
        return self._s3.get_size(self._get_object_key(key))

    def list_names(self, directories: Sequence[str]) -> list[list[str]]:
        return _map_concurrently(lambda directory: self._list_keys(directory, Delimiter="/"), directories)

    def _list_keys(self, directory: str, **parameters: str) -> list[str]:
        """The keys under `directory`, relative to it."""
        prefix = f"{self._get_object_key(directory)}/".removeprefix("/")
        keys: list[str] = []
        for page in self._s3.iterate_list_pages(prefix, **parameters):
            keys += [entry["Key"].removeprefix(prefix) for entry in page.get("Contents", ())]
            keys += [entry["Prefix"].removeprefix(prefix).rstrip("/") for entry in page.get("CommonPrefixes", ())]
        return list(filter(None, keys))

    def delete(self, key: str) -> None:
        for target in [*(f"{key}/{name}" for name in self._list_keys(key)), key]:
            with suppress(FileNotFoundError):
                self._s3.request("delete_object", Key=self._get_object_key(target))

    def remove_empty_directory(self, directory: str) -> None:
        """A bucket has no directories."""

    def get_free_bytes(self) -> int | None:
        return None


def _map_concurrently[T](function: Callable[[str], T], keys: Sequence[str]) -> list[T]:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, keys))


def _split_bodies(buffers: Iterable[bytes | np.ndarray]) -> Iterator[bytes]:
    """The bytes of `buffers`, in bodies of UPLOAD_PART_BYTES and a shorter last one."""
    pending = bytearray()
    for buffer_data in buffers:
        pending += buffer_data.data if isinstance(buffer_data, np.ndarray) else buffer_data
        while len(pending) >= UPLOAD_PART_BYTES:
            yield bytes(memoryview(pending)[:UPLOAD_PART_BYTES])
            del pending[:UPLOAD_PART_BYTES]
    if pending:
        yield bytes(pending)
