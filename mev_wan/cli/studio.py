"""Open a page on which to drag a timeline and try it, with the model kept loaded."""

import signal
import webbrowser
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import suppress
from pathlib import Path
from threading import Thread

from mev_wan.cli.options import add_options, given_options
from mev_wan.extras import require
from mev_wan.generation.options import SHARED, generation_options
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.studio.folder import Folder
from mev_wan.studio.session import Session

LEFT_OUT = ("num_frames", "context_parallel", "resume", "overwrite")  # of the options of `generate`


def add_arguments(parser: ArgumentParser) -> None:

    add = parser.add_argument
    add("--out", type=Path, default=Path("runs", "studio"), metavar="DIR", help="for the videos (default: %(default)s)")
    add("--port", type=int, default=8642, metavar="N", help="on 127.0.0.1, or 0 for any (default: %(default)s)")
    add("--open", action=BooleanOptionalAction, default=True, help="open the page in a browser (default: yes)")
    add("--event-lora", action="append", default=[], metavar="FILE", help="offer it for events; may be repeated")
    add_options(parser, {key: field for key, field in SHARED.items() if key not in LEFT_OUT})


def run(arguments: Namespace) -> None:
    web = require("aiohttp.web", "studio")

    from mev_wan.studio.server import application, listen

    options = generation_options(given_options(arguments, SHARED))
    loras = [StyleLora(path=name).found().path for name in arguments.event_lora]
    with listen(arguments.port) as listener:
        session = Session(Folder(arguments.out.expanduser(), loras), options)
        serving = {"sock": listener, "print": None, "access_log": None, "handle_signals": False}
        Thread(target=web.run_app, args=[application(session)], kwargs=serving, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an unfinished video's files are removed
        with suppress(KeyboardInterrupt):
            print(f"The studio is at {url} and keeps its videos in {session.folder.root}. Ctrl-C stops it.", flush=True)
            if arguments.open:  # a browser in the terminal would not return
                Thread(target=webbrowser.open, args=[url], daemon=True).start()
            # The model runs on the thread that loaded it: a second would start another OpenMP pool, which is slower.
            while True:
                session.run_next(timeout=0.5)  # on Windows, Ctrl-C cannot interrupt an endless wait
