"""What the services share: which key goes to which server, and what an error means."""

import json
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any, ClassVar
from urllib.parse import urlsplit

from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.files.content import hash_value
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.model import Answer, Failure, Outcome, Question, Reason, VisionLanguageModel

SERVER_KEY = "MEV_WAN_SERVER_KEY"
MAX_SIDE = 768
_NO_KEY = "no-key"  # both SDKs insist on one, and would otherwise take the vendor's from the environment
_DETAIL_LENGTH = 300


class Service(VisionLanguageModel):
    kind: ClassVar[str]  # the spec's prefix, and the extra's name
    sdk: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    url_variable: ClassVar[str]  # which the SDK reads when it is given no base URL
    vendor_host: ClassVar[str]
    default_max_frames: ClassVar[int]
    reads_context = False

    def __init__(self, model: str, base_url: str | None, timeout: float, max_frames: int | None) -> None:
        if base_url is not None:
            _check_url(base_url)
        self.name, self._model, self._base_url, self._timeout = f"{self.kind}:{model}", model, base_url, timeout
        self._max_frames = max_frames or self.default_max_frames
        self._key_variables = (SERVER_KEY,) if base_url else self.key_variables
        self._client: Any = None
        self._takes_temperature = True
        self._connecting = threading.Lock()

    @abstractmethod
    def _connect(self, key: str) -> Any:
        """The SDK's client, with its own retries off."""

    @abstractmethod
    def _call(self, question: Question, frames: Frames) -> Outcome:
        """Raises `InputError` for a video that cannot be read, and lets the SDK's errors through."""

    @abstractmethod
    def _server_error(self, error: Exception) -> Failure | str | None:
        """A `Failure` of this call, a message that stops the run, or None if the error is not the server's."""

    def settings(self) -> dict[str, Any]:
        """Another server may give the model's name to other weights. Its address counts, without any password."""
        url = (self._base_url or os.environ.get(self.url_variable, "")).strip()
        host, _, path = re.sub(r"^\w+://([^/]*@)?|/*([?#].*)?$", "", url).partition("/")
        server = {} if host.lower() in ("", self.vendor_host) else {"server": hash_value([host.lower(), path])}
        return {"max_frames": self._max_frames, "max_side": MAX_SIDE} | server

    def check(self) -> None:
        key = self._key()
        if not key and not self._base_url:
            raise InputError(f"{self.name} needs a key: set {self.key_variables[0]} in the environment")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{' or '.join(self._key_variables)} holds characters that no key has")
        require(self.sdk, self.kind)

    def ask(self, question: Question) -> Outcome:
        with self._connecting:
            if self._client is None:
                self.check()
                self._client = self._connect(self._key() or _NO_KEY)
        try:
            outcome = self._call(question, Frames.of(question, self._max_frames))
        except InputError as error:
            return Failure("unreadable", str(error))
        except Exception as error:  # the SDKs pass on whatever their HTTP and JSON libraries raise
            failure = self._server_error(error) or self._transport_failure(error)
            if isinstance(failure, str):
                raise InputError(f"{self.name}: {self._redacted(failure)}") from None
            outcome = failure
        return outcome if isinstance(outcome, Answer) else replace(outcome, detail=self._redacted(outcome.detail))

    def _at_zero_temperature(self, request: Callable[..., Any]) -> tuple[Any, float | None]:
        """The reply and its temperature: 0, or None for a model that refuses to have it set."""
        if self._takes_temperature:
            try:
                return request(temperature=0), 0
            except Exception as error:
                refusal = self._server_error(error)
                if not isinstance(refusal, Failure) or refusal.transient or "temperature" not in str(error).lower():
                    raise
                self._takes_temperature = False
        return request(), None

    def _by_status(self, status: int, message: str, retry_after: float | None) -> Failure | str:
        detail = f"HTTP {status}: {message}"
        if status in (401, 403):
            return f"access was refused; check the key in {self._key_variables[0]} ({detail})"
        if status in (404, 405) or 300 <= status < 400:
            return f"the service has no such model, or the base URL is wrong ({detail})"
        if status == 402:
            return f"the account has no credit ({detail})"
        reason: Reason = "timeout" if status in (408, 504) else "service"
        return Failure(reason, detail, status in (408, 409, 429) or status >= 500, retry_after)

    def _transport_failure(self, error: Exception) -> Failure:
        if any("Timeout" in kind.__name__ for kind in type(error).__mro__):  # by name: the SDKs use httpx or httpx2
            return Failure("timeout", f"no reply in {self._timeout:g} s", transient=True)
        if isinstance(error, json.JSONDecodeError):
            return Failure("malformed", "the service's reply is not JSON", transient=True)
        return Failure("service", f"{type(error).__name__}: {error.__cause__ or error}", transient=True)

    def _key(self) -> str:
        return next(filter(None, (os.environ.get(name, "").strip() for name in self._key_variables)), "")

    def _redacted(self, text: str) -> str:
        """One short line with no key in it: servers quote the key that they refuse."""
        text = text.replace(key, "[key]") if (key := self._key()) else text
        return " ".join(text.split())[:_DETAIL_LENGTH]


def retry_after(headers: Any) -> float | None:
    """The header's seconds, or the time until its date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _check_url(url: str) -> None:
    """The messages leave the URL out, since a wrong one may hold a key."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the base URL must look like http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"the base URL may hold no password and no query; put the key in {SERVER_KEY}")
