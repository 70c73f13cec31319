"""Reads a job's files from a folder or over HTTP, and nothing beyond them."""

import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pymlxc.common.records import StrPath
from pymlxc.train.job.deadline import Deadline
from pymlxc.train.job.manifest import MANIFEST_FILE

_CHUNK_BYTES = 1 << 20
_DEFAULT_PORTS = {"http": 80, "https": 443}
_BUSY = (429, 503)
_STATUS_ERRORS: dict[int, type[OSError]] = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
}


class Rejected(Exception):
    """The server has no work for us now. `timeout` is how many seconds it asks us to wait."""

    def __init__(self, timeout: float | None) -> None:
        super().__init__("the server rejected the request")
        self.timeout = timeout


class FolderSource:
    """A job in a folder."""

    def __init__(self, path: StrPath) -> None:
        folder = Path(path).expanduser()
        self._folder = folder.parent if folder.name == MANIFEST_FILE else folder

    def locate(self, name: str) -> str:
        """Where the file `name` is, for messages."""
        return str(self._folder / name)

    def chunks(self, name: str) -> Iterator[bytes]:
        """The content of the file `name`."""
        path = self._folder / name
        if not path.resolve().is_relative_to(self._folder.resolve()):
            raise ValueError(f"{path} is a link to a place outside the job")
        if not path.is_file():
            raise FileNotFoundError(f"{self._folder} holds no {name}, so it is not a whole job")
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk


class HttpSource:
    """A job on a web server. All its downloads together get `timeout` seconds."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self._url = urlsplit(url)
        if self._url.username is not None:
            raise ValueError("put the credentials in auth_token, not in the job's URL")
        # http.client would quote a token with a line break in its own error message.
        if token is not None and not re.fullmatch(r"[\x21-\x7e]+", token.strip()):
            raise ValueError("auth_token must be printable ASCII without spaces")
        self._timeout = timeout
        handlers = Deadline(timeout), _Bearer(url, token), _Redirects()
        self._opener = urllib.request.build_opener(*handlers)

    def locate(self, name: str) -> str:
        """The URL of the file `name`, without the query, which may hold a secret."""
        folder = self._url.path.removesuffix(f"/{MANIFEST_FILE}").rstrip("/")
        return self._url._replace(path=f"{folder}/{name}", query="", fragment="").geturl()

    def chunks(self, name: str) -> Iterator[bytes]:
        """The content of the file `name`."""
        where = self.locate(name)
        url = f"{where}?{self._url.query}" if self._url.query else where
        with self._explained(where), self._opener.open(url) as response:
            while chunk := response.read1(_CHUNK_BYTES):
                yield chunk

    @contextmanager
    def _explained(self, where: str) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in _BUSY:
                raise Rejected(_seconds(error.headers.get("Retry-After"))) from None
            kind = _STATUS_ERRORS.get(error.code, ConnectionError)
            advice = "; check auth_token" if kind is PermissionError else ""
            raise kind(f"{where} answered HTTP {error.code} {error.reason}{advice}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                raise TimeoutError(f"{where} timed out after {self._timeout:g} s") from None
            raise ConnectionError(f"cannot download {where}: {cause}") from error


def open_source(location: StrPath, token: str | None, timeout: float) -> FolderSource | HttpSource:
    """The reader for a URL or a folder."""
    if not isinstance(location, str) or "://" not in location:
        return FolderSource(location)
    if urlsplit(location).scheme not in _DEFAULT_PORTS:
        raise ValueError(f"a job's URL must start with http:// or https://, got {location!r}")
    return HttpSource(location, token, timeout)


class _Bearer(urllib.request.BaseHandler):
    """Adds the token to requests for the job's own scheme, host and port, and to no others."""

    def __init__(self, url: str, token: str | None) -> None:
        self._origin = _origin(url)
        self._token = token

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if self._token and _origin(request.full_url) == self._origin:
            request.add_unredirected_header("Authorization", f"Bearer {self._token.strip()}")
        return request

    https_request = http_request


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows redirects to the web only, and never from HTTPS down to HTTP."""

    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        # Closed first, because urllib would read a redirect's body whatever its size.
        fp.close()
        scheme = urlsplit(newurl).scheme
        if scheme not in ("https", req.type):
            raise ConnectionError(f"it redirects from {req.type} to {scheme}")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)


def _seconds(retry_after: str | None) -> float | None:
    """`Retry-After` is a number of seconds or a date."""
    text = (retry_after or "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    try:
        when = parsedate_to_datetime(text)
    except ValueError:
        return None
    when = when if when.tzinfo else when.replace(tzinfo=timezone.utc)
    return max((when - datetime.now(timezone.utc)).total_seconds(), 0.0)
