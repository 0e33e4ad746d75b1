"""Gemini, through google-genai."""

import io
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mev_wan.data.video.decoding import open_video
from mev_wan.data.video.media import Media
from mev_wan.data.video.write import encode_video
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.model import Failure, Outcome, Question, parse_answer
from mev_wan.vlm.schemas import LIST_BOUNDS, TEXT_BOUNDS, service_schema
from mev_wan.vlm.services.service import MAX_SIDE, Service, retry_after

MAX_FPS = 24
INLINE_BYTES = 14_000_000  # base64 adds a third, and so a request stays under 20 MB
POLL_SECONDS = 2.0
THINKING_BUDGETS = {"gemini-2.5-pro": 128}  # as in the official judge; Gemini 4 refuses a budget
_MP4 = "video/mp4"
_RETRIABLE_FINISHES = ("OTHER", "MALFORMED_RESPONSE", "FINISH_REASON_UNSPECIFIED")


class GeminiModel(Service):
    kind, sdk = "gemini", "google.genai"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    url_variable, vendor_host = "GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com"
    default_max_frames = 1024

    def _connect(self, key: str) -> Any:
        from google.genai import Client, types

        # From Gemini 3 on, and so under the -latest names, a low temperature can make the model loop.
        self._takes_temperature = not re.search(r"gemini-(?![12]\.)", self._model)
        options = types.HttpOptions(
            base_url=self._base_url,
            timeout=math.ceil(self._timeout * 1000),
            client_args={"follow_redirects": False},  # a redirect would send the key to another host
        )
        return Client(vertexai=False, api_key=key, http_options=options)

    def _call(self, question: Question, frames: Frames) -> Outcome:
        from google.genai import types

        frames = replace(frames, count=min(frames.count, max(1, math.floor(MAX_FPS * frames.seconds))))
        budget = THINKING_BUDGETS.get(self._model.removeprefix("models/"))
        config = partial(
            types.GenerateContentConfig,
            thinking_config=types.ThinkingConfig(thinking_budget=budget) if budget else None,
            response_mime_type="application/json",
            response_json_schema=service_schema(question.schema, TEXT_BOUNDS | LIST_BOUNDS),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            automatic_continuation=False,  # or the SDK makes more paid calls to extend a long answer
        )
        original = original_mp4(question.media, INLINE_BYTES) if question.start == 0 and question.end is None else None
        with self._video_part(original or encode_clip(frames, MAX_SIDE)) as video:
            video.video_metadata = types.VideoMetadata(fps=min(frames.fps, MAX_FPS))  # the default is 1
            video.media_processing = types.MediaProcessing.STATIC  # or the model may choose its own frames
            ask = partial(self._client.models.generate_content, model=self._model, contents=[video, question.prompt])
            reply, temperature = self._at_zero_temperature(lambda **sampling: ask(config=config(**sampling)))

        # For a blocked or truncated answer the SDK raises nothing, and the text is None.
        if reply.prompt_feedback and reply.prompt_feedback.block_reason:
            return Failure("blocked", reply.prompt_feedback.block_reason.value)
        finish = reply.candidates[0].finish_reason if reply.candidates else None
        if finish in ("MAX_TOKENS", "CONTINUATION"):
            return Failure("truncated", "the answer reached the model's limit of tokens")
        if finish and finish not in ("STOP", *_RETRIABLE_FINISHES):
            return Failure("blocked", finish.value)
        sampling = frames.sampling() | {"temperature": temperature, "max_side": None if original else MAX_SIDE}
        sampling |= {"thinking_budget": budget} if budget else {}
        return parse_answer(question, reply.text or "", reply.model_version or self._model, sampling)

    @contextmanager
    def _video_part(self, clip: bytes) -> Iterator[Any]:
        """Inline, or else an upload that is deleted after the call."""
        from google.genai import types

        if len(clip) <= INLINE_BYTES:
            yield types.Part.from_bytes(data=clip, mime_type=_MP4)
            return
        files = self._client.files
        file = files.upload(file=io.BytesIO(clip), config={"mime_type": _MP4})
        try:
            deadline = time.monotonic() + self._timeout
            while file.state == "PROCESSING":
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(POLL_SECONDS)
                file = files.get(name=file.name)
            if file.state == "FAILED":
                raise RuntimeError("the service could not process the uploaded video")
            yield types.Part.from_uri(file_uri=file.uri, mime_type=_MP4)
        finally:
            with suppress(Exception):  # a failed delete must not lose the answer, and uploads expire anyway
                files.delete(name=file.name)

    def _server_error(self, error: Exception) -> Failure | str | None:
        from google.genai.errors import APIError

        if not isinstance(error, APIError):
            return None
        details = str(error.details)
        wait = retry_after(getattr(error.response, "headers", {}))
        if delay := re.search(r"'retryDelay': '(\d+(?:\.\d+)?)s'", details):  # Gemini names its wait in the body
            wait = float(delay[1])
        if error.status == "FAILED_PRECONDITION":
            return f"the account cannot use this model ({error.message})"
        return self._by_status(401 if "API_KEY_INVALID" in details else error.code, str(error.message), wait)


def original_mp4(media: Media, max_bytes: int) -> bytes | None:
    """The file itself if it is a small H.264 mp4 with no other track. Sound or subtitles could sway a judge."""
    with open_video(media) as (container, stream):
        is_h264_mp4 = "mp4" in container.format.name and stream.codec_context.name == "h264"
        suitable = is_h264_mp4 and len(container.streams) == 1
    with media.open() as file:
        return file.read() if suitable and media.byte_count() <= max_bytes else None


def encode_clip(frames: Frames, max_side: int) -> bytes:
    """Just these frames, upright, with time 0 at the stretch's start. The sound and the file's tags stay behind."""
    even = (one.resize((one.width + one.width % 2, one.height + one.height % 2)) for one in frames.pictures(max_side))
    with TemporaryDirectory() as folder:
        encode_video(path := Path(folder, "clip.mp4"), map(np.asarray, even), frames.fps, crf=16)
        return path.read_bytes()
