import asyncio
import json
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
from aiohttp import web

from mev_wan.generation.options import generation_options
from mev_wan.studio.folder import Folder
from mev_wan.studio.server import application, listen
from mev_wan.studio.session import Session


class Studio(NamedTuple):
    port: int
    root: Path
    session: Session | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def request(self, path, body=None, headers=None, **query):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", f"{path}?{urlencode(query)}", data, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def call(self, path, body=None, **query):
        return json.loads(self.request(f"/api/{path}", body, **query)[2])

    def make(self, **draft):
        key = self.call("start", draft)
        while "takes" not in (answer := self.call(f"jobs/{key}")):
            pass
        return answer


@contextmanager
def serving(root, named=(), port=0, **options):
    session = Session(Folder(root, named), generation_options({"model": "nano", "device": "cpu", "steps": 2} | options))
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application(session), shutdown_timeout=0.1)

    async def serve():
        await runner.setup()
        await web.SockSite(runner, listener).start()

    def work():
        while not stopped.is_set():
            session.run_next(timeout=0.02)

    stopped = threading.Event()
    with listen(port) as listener, closing(loop):
        (worker := threading.Thread(target=work)).start()
        (thread := threading.Thread(target=loop.run_forever)).start()  # Playwright's loop has this thread
        try:
            asyncio.run_coroutine_threadsafe(serve(), loop).result()
            yield Studio(listener.getsockname()[1], session.folder.root, session)
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            for job in session.jobs.values():
                job.cancelled = True
            stopped.set()
            worker.join()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(tmp_path / "studio", **options))


@pytest.fixture
def studio(start):
    return start()
