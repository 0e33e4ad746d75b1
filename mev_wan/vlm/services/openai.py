"""OpenAI, and servers that speak its chat API (vLLM, llama.cpp)."""

import base64
import io
from functools import partial
from typing import Any

from PIL.Image import Image

from mev_wan.vlm.frames import Frames
from mev_wan.vlm.model import Failure, Outcome, Question, parse_answer
from mev_wan.vlm.schemas import TEXT_BOUNDS, service_schema, subschemas
from mev_wan.vlm.services.service import MAX_SIDE, Service, retry_after

_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
_NOT_STRICT = {"prefixItems", "oneOf", "allOf", "uniqueItems"}  # strict mode refuses a schema with one


class OpenAIModel(Service):
    """Sends frames as images, each after its timestamp, since every server subsamples a video differently."""

    kind = sdk = "openai"
    key_variables = ("OPENAI_API_KEY",)
    url_variable, vendor_host = "OPENAI_BASE_URL", "api.openai.com"
    default_max_frames = 128

    def _connect(self, key: str) -> Any:
        from openai import DefaultHttpxClient, OpenAI

        def drop_account_headers(request: Any) -> None:
            """The SDK adds the account's ids and OPENAI_CUSTOM_HEADERS, which are not for another server."""
            for name in request.headers.keys() - _PLAIN_HEADERS:
                del request.headers[name]
            request.headers["authorization"] = f"Bearer {key}"

        hooks = {"request": [drop_account_headers] if self._base_url else []}
        http = DefaultHttpxClient(follow_redirects=False, event_hooks=hooks)  # or frames could reach another host
        return OpenAI(api_key=key, base_url=self._base_url, timeout=self._timeout, max_retries=0, http_client=http)

    def _call(self, question: Question, frames: Frames) -> Outcome:
        content: list[dict[str, Any]] = []
        for label, picture in frames.labelled(MAX_SIDE):
            content += [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": _url(picture)}}]
        content.append({"type": "text", "text": question.prompt})
        schema = service_schema(question.schema, TEXT_BOUNDS)
        strict = not any(node.keys() & _NOT_STRICT or node.get("additionalProperties") for node in subschemas(schema))
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}
        messages, create = [{"role": "user", "content": content}], self._client.chat.completions.create
        request = partial(create, model=self._model, messages=messages, response_format=shape)
        reply, temperature = self._at_zero_temperature(request)

        if not getattr(reply, "choices", None):  # the SDK hands back whatever came with status 200
            return Failure("malformed", "the service's reply holds no answer", transient=True)
        choice = reply.choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            return Failure("blocked", choice.message.refusal or "by the content filter")
        if choice.finish_reason == "length":
            return Failure("truncated", "the answer reached the server's limit of tokens")
        sampling = frames.sampling() | {"temperature": temperature, "max_side": MAX_SIDE}
        return parse_answer(question, choice.message.content or "", reply.model or self._model, sampling)

    def _server_error(self, error: Exception) -> Failure | str | None:
        from openai import APIStatusError

        if not isinstance(error, APIStatusError):
            return None
        message = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
        if error.code in ("content_policy_violation", "content_filter"):
            return Failure("blocked", message)
        status = {"insufficient_quota": 402, "model_not_found": 404}.get(str(error.code), error.status_code)
        return self._by_status(status, message, retry_after(error.response.headers))


def _url(picture: Image) -> str:
    picture.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
