"""A client for Prometheus's HTTP API."""

import base64
import http.client
import os
import urllib.error
import urllib.request
from typing import Any, Generic, TypeVar
from urllib.parse import unquote, urlencode, urlsplit

import msgspec

from fallow.formats.samples.dcgm_exporter import Series
from fallow.model.errors import FallowError, InputError
from fallow.model.input_guards import decode_json

TOKEN_VARIABLE = "FALLOW_PROMETHEUS_TOKEN"
T = TypeVar("T")


class _Reply(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] = []


class Matrix(msgspec.Struct):
    result: list[Series]


class Prometheus:
    def __init__(self, url: str, timeout_s: float = 120, advice: str = "") -> None:
        """`advice` ends the message if the server cannot be reached."""
        self._timeout_s, self._advice = timeout_s, advice
        try:
            parts = urlsplit(url)
            parts.port  # noqa: B018
        except ValueError as error:
            raise InputError("the Prometheus server's address is not a URL such as http://monitor:9090.") from error
        path = parts.path.partition("/api/v1")[0].rstrip("/").removesuffix("/graph").removesuffix("/query")
        # The password stays out of messages and the store.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        self._authorization: str | None = f"Bearer {token}" if token else None
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._authorization = f"Basic {base64.b64encode(login.encode()).decode()}"

    def ask(self, endpoint: str, kind: type[T], parameters: dict[str, Any]) -> T:
        request = urllib.request.Request(f"{self.name}/api/v1/{endpoint}?{urlencode(parameters)}")
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout_s) as response:
                reply: _Reply[T] = decode_json(response.read(), _Reply[kind])  # type: ignore[valid-type]
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from error
        except msgspec.DecodeError as error:
            raise InputError(f"{self.name} does not answer as Prometheus does ({error}).") from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            reason = getattr(error, "reason", None) or type(error).__name__
            raise FallowError(f"cannot reach {self.name}: {reason}. {self._advice}".rstrip()) from error
        if reply.warnings:
            raise FallowError(f"{self.name} gave only a part of its data: {reply.warnings[0]}. Try again later.")
        return reply.data

    def _refusal(self, error: urllib.error.HTTPError) -> FallowError:
        if error.code in (401, 403):
            return InputError(f"{self.name} wants a login. Put it in the URL, or a token in {TOKEN_VARIABLE}.")
        if error.code == 404:
            return InputError(f"{self.name} has no Prometheus API. Name the server, not an exporter or Grafana.")
        return FallowError(f"{self.name} answered {error.code}: {error.read(300).decode(errors='replace').strip()}")
