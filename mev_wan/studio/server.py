"""The studio over HTTP, for a browser on the same machine."""

import asyncio
import re
import socket
from pathlib import Path
from typing import Any

from aiohttp import web

from mev_wan.errors import InputError
from mev_wan.files.documents import parse_json
from mev_wan.studio.session import Session
from mev_wan.timeline.fields import as_mapping

MAX_UPLOAD = 32 << 20
PROGRESS_INTERVAL = 0.25  # seconds

_REPORT = Path(__file__).parents[1] / "evaluation" / "report" / "templates"
_PAGE = (*Path(__file__).with_name("page").iterdir(), *_REPORT.glob("player.*"), _REPORT / "base.css")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "media-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port} ({error}); choose another `port`, or 0 for any") from None


@web.middleware
async def _guard(request: web.Request, handler: Any) -> web.StreamResponse:
    """Other sites' pages can reach the loopback address too, directly or by pointing their own name at it."""
    host, headers = request.headers.get("Host", ""), request.headers
    foreign = headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none") and request.path != "/"
    foreign |= headers.get("Origin", f"http://{host}") != f"http://{host}"
    if foreign or not re.fullmatch(r"(127\.0\.0\.1|localhost)(:[0-9]+)?", host):
        raise web.HTTPForbidden(text="The studio answers only its own page, at 127.0.0.1 or localhost.")
    try:
        reply = await handler(request)
    except web.HTTPRequestEntityTooLarge:
        reply = {"fault": f"the file is larger than the limit of {MAX_UPLOAD >> 20} MiB"}
    except (InputError, OSError) as error:  # an ordinary answer, while the user types
        reply = {"fault": str(error)}
    response = reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
    response.headers.update(_HEADERS)
    return response


def application(session: Session) -> web.Application:
    folder, routes, page = session.folder, web.RouteTableDef(), {path.name: path for path in _PAGE}

    @routes.get("/{name:[a-z.]*}")
    async def static(request: web.Request) -> web.FileResponse:
        if (path := page.get(request.match_info["name"] or "index.html")) is None:
            raise web.HTTPNotFound
        return web.FileResponse(path, headers={"Content-Type": _TYPES[path.suffix]})  # Windows' own table may be wrong

    @routes.get("/api/media")
    async def media(request: web.Request) -> web.FileResponse:
        path = folder.file(request.query.get("name", ""))
        if not re.fullmatch(r"\.(mp4|png|jpe?g|jfif|webp|avif|bmp|gif)", path.suffix.lower()) or "\0" in str(path):
            raise web.HTTPNotFound
        return web.FileResponse(path)

    @routes.get("/api/studio")
    async def describe(_: web.Request) -> Any:
        return await asyncio.to_thread(session.describe) | {"maxUpload": MAX_UPLOAD}

    @routes.post("/api/{kind:picture|timeline}")
    async def upload(request: web.Request) -> Any:
        read = folder.add_picture if request.match_info["kind"] == "picture" else folder.read_timeline
        return await asyncio.to_thread(read, request.query.get("name", ""), await request.read())

    @routes.post("/api/{verb:plan|start}")
    async def submit(request: web.Request) -> Any:
        draft = as_mapping(parse_json(await request.read()), "timeline, seeds")
        return await asyncio.to_thread(session.plan if request.match_info["verb"] == "plan" else session.start, draft)

    @routes.get("/api/jobs/{key}")
    @routes.delete("/api/jobs/{key}")
    async def follow(request: web.Request) -> Any:
        """Answers as soon as the job ends, and otherwise after a short wait, so the page simply asks again."""
        if (job := session.jobs.get(request.match_info["key"])) is None:
            raise InputError("the studio was restarted before this video was finished")
        job.cancelled |= request.method == "DELETE"
        if not await asyncio.to_thread(job.finished.wait, PROGRESS_INTERVAL):
            return {"share": job.share}
        return {"takes": list(folder.takes(job.videos)), "error": job.error}

    app = web.Application(middlewares=[_guard], client_max_size=MAX_UPLOAD)
    app.add_routes(routes)
    return app
