"""A vision-language model whose answers a test decides."""

import json

from mev_wan.vlm import Failure, VisionLanguageModel
from mev_wan.vlm.model import parse_answer


class Scripted(VisionLanguageModel):
    name = "scripted"

    def __init__(self, monkeypatch, script):
        self.script, self.asked = script, []
        monkeypatch.setattr("mev_wan.cli.vlm_options.open_model", lambda *_, **__: self)

    def ask(self, question):
        self.asked.append(question)
        reply = self.script(question)
        return reply if isinstance(reply, Failure) else parse_answer(question, json.dumps(reply), "1", {})
