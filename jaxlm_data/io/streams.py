"""File objects over a `File`, for libraries that read from one."""

import io
from typing import TYPE_CHECKING

from jaxlm_data.io.files import File

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PAGE, _MOST_PAGES = 1 << 16, 256  # bytes in each


class FileStream(io.RawIOBase):
    """Fetches just what is asked for."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        size = min(len(target), self._file.size - self._at)
        if size <= 0:
            return 0
        target[:size] = self._fetch(self._at, size)
        self._at += size
        return size

    def _fetch(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)


class PagedStream(FileStream):
    """Fetches and keeps whole pages, for h5py, which asks for metadata in many small reads."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._pages = {0: file.head(_PAGE)}  # fetched before h5py takes its global lock

    def _fetch(self, offset: int, size: int) -> bytes:
        number, inside = divmod(offset, _PAGE)
        if inside + size > _PAGE:
            return self._file.read(offset, size)
        if number not in self._pages:
            if len(self._pages) > _MOST_PAGES:
                self._pages.clear()
            start = number * _PAGE
            self._pages[number] = self._file.read(start, min(_PAGE, self._file.size - start))
        return self._pages[number][inside : inside + size]
