"""Bytes that stay in memory while they are few, and move to a temporary file when they are many."""

import tempfile
import threading
import weakref

_IN_MEMORY = 32 << 20


class Spool:
    """Pieces are added at the end, and read back from anywhere."""

    def __init__(self, start: bytes = b"") -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed below)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0
        self.add(start)

    def add(self, piece: bytes) -> int:
        """Store a piece, and return where it starts."""
        with self._lock:
            start = self._file.seek(self._size)
            try:
                self._size += self._file.write(piece)
            except OSError as error:
                raise OSError(
                    f"cannot keep the data in {tempfile.gettempdir()} ({error.strerror}); "
                    "set TMPDIR to a folder with more room"
                ) from error
        return start

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def __reduce__(self) -> tuple[type["Spool"], tuple[bytes]]:
        return Spool, (self.read(0, self._size),)
