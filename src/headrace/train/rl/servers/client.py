"""JSON over HTTP to the server that the user named. No proxy or redirect is followed, so none gets the key."""

import http.client
import json
import os
import time
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from headrace.config.parse import KEY_VARIABLE
from headrace.errors import one_line
from headrace.train.rl.user_code import RolloutError

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16)
_CONNECT_SECONDS = 10
_GET_SECONDS = 60
_REPLY_SECONDS = 1800  # An answer may wait in the server's queue behind all the others.
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_LONGEST_SHOWN = 300


class ServerError(RolloutError):
    """A request that failed. `status` is None if there was no reply."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in _TRANSIENT


class Client:
    """The client of the server at `url`, which may end in /v1. Any thread may use it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._root = self._parts.path.rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise RolloutError(f"{KEY_VARIABLE} has characters that no key has. Set it to the server's --api-key.")

    def ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """The reply to a request that is safe to repeat, which is tried again after a transient failure."""
        for seconds in RETRY_SECONDS:
            try:
                return self.ask_once(path, body)
            except ServerError as error:
                if not error.is_transient:
                    raise
            time.sleep(seconds)
        return self.ask_once(path, body)

    def ask_once(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """The reply to a POST of `body`, or without one to a GET. It is None unless it is JSON."""
        try:
            status, reply = self._exchange(path, body)
        except (OSError, http.client.HTTPException) as error:
            cause = f"did not answer {path} ({self.quote(one_line(error))})"
            raise ServerError(f"The server at {self.url} {cause}. Check that it is running.", None) from None
        if status != HTTPStatus.OK:
            raise self._refusal(path, status, reply)
        try:
            return json.loads(reply)
        except ValueError:
            return None

    def quote(self, text: str) -> str:
        """The server's words for a message. Some servers repeat the key in theirs."""
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.split())[:_LONGEST_SHOWN]

    def _exchange(self, path: str, body: Mapping[str, Any] | None) -> tuple[int, bytes]:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        with closing(kind(self._parts.netloc, timeout=_CONNECT_SECONDS)) as connection:
            connection.connect()
            seconds = _GET_SECONDS if body is None else _REPLY_SECONDS
            connection.sock.settimeout(seconds)
            content = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", self._root + path, content, headers)
            try:
                response = connection.getresponse()
                return response.status, response.read()
            except TimeoutError:  # It is not tried again, which would only multiply the wait.
                cause = f"has not answered {path} in {seconds:,} seconds"
                raise RolloutError(f"The server at {self.url} {cause}. Check its log.") from None

    def _refusal(self, path: str, status: int, reply: bytes) -> ServerError:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            detail = f"Set {KEY_VARIABLE} to its key."
        elif HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            detail = "No redirect is followed, so give --sampler-url the server's own address."
        else:
            detail = f"It says: {self.quote(reply.decode(errors='replace'))}"
        return ServerError(f"The server at {self.url} answered {path} with status {status}. {detail}", status)
