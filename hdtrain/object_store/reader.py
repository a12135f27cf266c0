"""The bytes of one version of a store's object, read ahead in bounded memory, and again if the connection breaks."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from hdtrain.object_store.failures import patiently, replaced, store_errors

BLOCK_BYTES = 2**22
MOST_BLOCKS = 4  # Parquet reads its columns side by side
_CONTENT_KEYS = ("ETag", "etag", "blob_id")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")


def version_of(info: dict[str, Any], keys: tuple[str, ...] = _CONTENT_KEYS + _TIME_KEYS) -> str:
    """Of fsspec's description of a file. Each store has its own word for it."""
    return next((str(info[key]).strip('"') for key in keys if info.get(key)), "")


class StoreReader(io.RawIOBase):
    """It raises StoreError rather than end early, or go on in another version than the one that was listed."""

    def __init__(self, url: str, size: int, version: str) -> None:
        self._url, self._size, self._version, self._at = url, size, version, 0
        self._blocks: dict[int, Future[bytes]] = {}  # the last used comes last
        self._fetcher = ThreadPoolExecutor(1)
        self._file: Any = None  # the fetcher's alone
        with store_errors(url):
            import fsspec

            self._store, self._path = fsspec.url_to_fs(url)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        number, start = divmod(self._at, BLOCK_BYTES)
        part = memoryview(patiently(self._url, partial(self._block, number)))[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        if start + len(part) == BLOCK_BYTES:
            del self._blocks[number]
        return len(part)

    def close(self) -> None:
        if not self.closed:
            self._blocks.clear()
            self._fetcher.submit(lambda: self._file and self._file.close())
            self._fetcher.shutdown(wait=False)
        super().close()

    def _block(self, number: int) -> bytes:
        for each in range(number, min(number + 2, -(-self._size // BLOCK_BYTES))):
            known = self._blocks.pop(each, None)
            self._blocks[each] = known or self._fetcher.submit(self._fetch, each)
        for each in list(self._blocks)[:-MOST_BLOCKS]:
            self._blocks.pop(each).cancel()
        if error := self._blocks[number].exception():
            while self._blocks:
                self._blocks.popitem()[1].cancel()
            raise error
        return self._blocks[number].result()

    def _fetch(self, number: int) -> bytes:
        file, self._file = self._file or self._open(), None  # after a failure it is opened anew
        wanted = min(BLOCK_BYTES, self._size - number * BLOCK_BYTES)
        file.seek(number * BLOCK_BYTES)
        if len(block := file.read(wanted)) != wanted:
            raise ConnectionError("its answer ends early")
        self._file = file
        return block

    def _open(self) -> Any:
        """s3fs then asks for each range of this version alone."""
        self._store.invalidate_cache()
        file = self._store.open(self._path, cache_type="none")
        version = version_of(getattr(file, "details", {}), _CONTENT_KEYS) or self._version
        if (file.seek(0, io.SEEK_END), version) != (self._size, self._version):
            raise replaced(self._url)
        return file
