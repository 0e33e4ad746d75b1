"""The real Hub client, against a local server that keeps repos in memory."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from mev_wan import InputError, MEVWanPipeline
from mev_wan.generation.record import read_record

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["Content-Length"])), self.server.repos
        repo = "/".join(self.path.split("/")[3:5])
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            status = 409 if repo in repos else 200
            self.server.created.append(asked)
            repos.setdefault(repo, {})
            return self.reply({"url": f"{constants.ENDPOINT}/{repo}"}, status)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if "/commit/" in self.path:
            files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            repos[repo] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        return self.reply({"commitUrl": f"{constants.ENDPOINT}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        found = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(\w+)/\w+/?([^?]*))?", self.path)
        if not found or (files := self.server.repos.get(found[1])) is None:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if found[2] == "resolve":
            return self.reply(files[found[3]], headers={"ETag": hashes[found[3]], "X-Repo-Commit": COMMIT})
        if found[2] == "tree":
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in files])
        return self.reply({"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.created, address = {}, [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_export_is_pushed_privately_and_its_cards_snippet_runs(hub, cli, tmp_path):
    status, printed = cli("export", "nano", "--out", "first", "--push", "lab/balls")
    assert status == 0, printed.err
    assert hub.created[0].get("visibility", hub.created[0].get("private")) in ("private", True)
    exec(re.search(r"```python\n(.*?)```", hub.repos["lab/balls"]["README.md"].decode(), re.DOTALL)[1], {})
    assert read_record(tmp_path / "ball.json").adapter == "lab/balls"

    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("lab/balls")
    with pytest.raises(InputError, match="lab/absent: no such folder, and the Hub did not supply it"):
        pipe.load_event_adapter("lab/absent")
    status, printed = cli("export", "lab/balls", "--out", "second", "--push", "lab/balls")
    assert (status, "it exists; pass --overwrite" in printed.err) == (1, True)
    assert cli("export", "lab/balls", "--out", "third", "--push", "lab/balls", "--overwrite")[0] == 0
