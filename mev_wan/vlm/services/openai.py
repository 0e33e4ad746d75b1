"""OpenAI, and servers that speak its chat API (vLLM, llama.cpp)."""

import base64
import io
from typing import Any

from PIL.Image import Image

from mev_wan.vlm.frames import Frames
from mev_wan.vlm.questions import Answer, Failure, Question, parse_answer
from mev_wan.vlm.schemas import closed_schema, subschemas
from mev_wan.vlm.services.service import MAX_SIDE, Service, retry_after


class OpenAIModel(Service):
    """Frames go as images after their times: servers that take a video thin it out, each in its own way."""

    kind = sdk = "openai"
    key_variables = ("OPENAI_API_KEY",)
    default_max_frames = 128
    _takes_temperature = True

    def _connect(self, key: str) -> Any:
        from openai import OpenAI

        return OpenAI(api_key=key, base_url=self._base_url, timeout=self._timeout, max_retries=0)

    def _call(self, question: Question, frames: Frames) -> Answer | Failure:
        content: list[dict[str, Any]] = []
        for label, picture in zip(frames.labels(), frames.pictures(MAX_SIDE), strict=True):
            content += [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": _url(picture)}}]
        content.append({"type": "text", "text": question.prompt})
        schema = closed_schema(question.schema)
        strict = not any("prefixItems" in node or node.get("additionalProperties") for node in subschemas(schema))
        reply, temperature = self._complete(
            messages=[{"role": "user", "content": content}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema, "strict": strict},
            },
        )

        if not getattr(reply, "choices", None):  # the SDK hands back whatever came with status 200
            return Failure("malformed", "the service's reply holds no answer", transient=True)
        choice = reply.choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            return Failure("blocked", choice.message.refusal or "by the content filter")
        if choice.finish_reason == "length":
            return Failure("truncated", "the answer reached the server's limit of tokens")
        sampling = frames.sampling() | {"temperature": temperature, "max_side": MAX_SIDE}
        return parse_answer(question, choice.message.content or "", reply.model or self._model, sampling)

    def _complete(self, **request: Any) -> tuple[Any, float | None]:
        """The reply and its temperature: 0, or None for a reasoning model that allows only its own."""
        from openai import BadRequestError

        create = self._client.chat.completions.create
        if self._takes_temperature:
            try:
                return create(model=self._model, temperature=0, **request), 0
            except BadRequestError as error:
                if error.param != "temperature":
                    raise
                self._takes_temperature = False
        return create(model=self._model, **request), None

    def _refusal(self, error: Exception) -> Failure | str | None:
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
