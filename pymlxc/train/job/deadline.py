"""One time limit for all of a download: connections, redirects, headers and bodies."""

import http.client
import io
import socket
import time
import urllib.request
from typing import Any


class Deadline(urllib.request.HTTPSHandler, urllib.request.HTTPHandler):
    """Opens URLs so that no wait lasts beyond `seconds` from now.

    A socket's own time-out starts again with each byte that arrives, and with each redirect.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._end = time.monotonic() + seconds

    def time_left(self) -> float:
        """Seconds above 0, or else it raises."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def do_open(self, http_class: Any, req: urllib.request.Request, **settings: Any) -> Any:
        def connection(*args: Any, **keywords: Any) -> Any:
            made = http_class(*args, **keywords)
            made.response_class = self._response
            return made

        req.timeout = self.time_left()
        return super().do_open(connection, req, **settings)

    def _response(self, sock: socket.socket, *args: Any, **keywords: Any) -> Any:
        response = http.client.HTTPResponse(sock, *args, **keywords)
        response.fp = io.BufferedReader(_Reader(sock, response.fp.detach(), self))
        return response


class _Reader(io.RawIOBase):
    def __init__(self, sock: socket.socket, raw: Any, deadline: Deadline) -> None:
        self._socket, self._raw, self._deadline = sock, raw, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        self._socket.settimeout(self._deadline.time_left())
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
