"""A server on this machine that speaks Gemini's and OpenAI's protocols, and fails on request.

    with FakeServices(lambda call: {"ok": True}) as server:
        model = open_model("gemini:any", base_url=server.url("gemini"))

`reply(call)` gives the answer (a dict, or its text) or one of the faults below. `server.calls` lists what arrived.
"""

import base64
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VERSION = "fake-001"
BLOCKED, FILTERED, TRUNCATED = object(), object(), object()  # the prompt refused; the answer withheld; cut short
RUNS_ON = object()  # Gemini's offer to go on in another call
HANG, DROP, GARBAGE = object(), object(), object()  # no reply; a closed connection; status 200 with no JSON


@dataclass
class Status:
    code: int
    error: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    kind: str
    body: dict
    key: str
    time: float
    headers: dict

    @property
    def parts(self):
        return self.body["contents"][0]["parts"] if self.kind == "gemini" else self.body["messages"][0]["content"]

    @property
    def prompt(self):
        return self.parts[-1]["text"]

    @property
    def schema(self):
        if self.kind == "gemini":
            return self.body["generationConfig"]["responseJsonSchema"]
        return self.body["response_format"]["json_schema"]["schema"]

    @property
    def media(self):
        """The bytes of Gemini's inline video, or of each of OpenAI's frames."""
        if self.kind == "gemini":
            return [base64.urlsafe_b64decode(part["inlineData"]["data"]) for part in self.parts if "inlineData" in part]
        return [base64.b64decode(p["image_url"]["url"].partition(",")[2]) for p in self.parts if "image_url" in p]


class FakeServices(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, reply, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.delay, self.calls, self.closing = reply, delay, [], threading.Event()
        self.uploads, self.deleted, self.file_states = [], [], ["PROCESSING", "ACTIVE"]

    def url(self, kind):
        return f"http://127.0.0.1:{self.server_port}" + ("/v1" if kind == "openai" else "")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client that gave up, or was killed
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.path.startswith("/upload/"):
            return self._send(200, {}, {"x-goog-upload-url": f"{server.url('gemini')}/chunks"})
        if self.path == "/chunks":
            server.uploads.append(body)
            return self._send(200, {"file": self._file()}, {"x-goog-upload-status": "final"})
        kind = "gemini" if self.path.endswith(":generateContent") else "openai"
        key = self.headers.get("x-goog-api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")
        server.calls.append(call := Call(kind, json.loads(body), key, time.monotonic(), dict(self.headers)))
        reply = server.reply(call)
        server.closing.wait(None if reply is HANG else server.delay)
        if reply is HANG or reply is DROP:
            self.close_connection = True
        elif reply is GARBAGE:
            self._send(200, b"<html>Bad gateway")
        elif isinstance(reply, Status):
            self._send(reply.code, {"error": {"code": reply.code, "message": "planted"} | reply.error}, reply.headers)
        else:
            text = json.dumps(reply) if isinstance(reply, dict) else reply
            self._send(200, (_gemini if kind == "gemini" else _openai)(text))

    def do_GET(self):
        self._send(200, self._file())

    def do_DELETE(self):
        self.server.deleted.append(self.path)
        self._send(200, {})

    def _file(self):
        states = self.server.file_states
        state = states.pop(0) if len(states) > 1 else states[0]
        return {"name": "files/clip", "uri": f"{self.server.url('gemini')}/files/clip", "state": state}

    def _send(self, status, content, headers=()):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)


def _gemini(text):
    if text is BLOCKED:
        return {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}, "modelVersion": VERSION}
    candidate = {"finishReason": {FILTERED: "SAFETY", TRUNCATED: "MAX_TOKENS"}.get(text, "STOP")}
    if text is RUNS_ON:
        candidate = {"finishReason": "CONTINUATION", "continuationToken": "AAAA"}
    if isinstance(text, str):
        candidate["content"] = {"role": "model", "parts": [{"text": text}]}
    return {"candidates": [candidate], "modelVersion": VERSION}


def _openai(text):
    message = {"role": "assistant", "content": text if isinstance(text, str) else None}
    message["refusal"] = "I cannot help with that." if text is BLOCKED else None
    finish = {FILTERED: "content_filter", TRUNCATED: "length"}.get(text, "stop")
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": VERSION, "choices": [choice]}
