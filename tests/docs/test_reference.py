"""The pages that list names, against the code."""

import re
import tomllib
from importlib import import_module

import pytest

from mev_wan.cli import main
from tests.docs.pages import DOCS, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def sections(name):
    text = (DOCS / name).read_text(encoding="utf-8")
    return dict(section.split("\n", 1) for section in text.split("\n## ")[1:])


def first_column(text):
    """The code spans in the first cell of each table row."""
    return [name for cell in re.findall(r"^\|(.*?)\|", text, re.MULTILINE) for name in re.findall("`(.*?)`", cell)]


def test_every_listed_name_imports_and_every_exported_name_is_listed():
    listed = {title.strip("`"): first_column(text) for title, text in sections("api.md").items()}
    assert "Timeline" in listed["mev_wan"]
    for name, names in listed.items():
        module = import_module(name)
        assert [missing for missing in names if not hasattr(module, missing)] == [], name
        assert set(getattr(module, "__all__", ())) - {*names, *listed["mev_wan"]} == set(), name


def test_the_listed_commands_are_the_parsers(capsys, monkeypatch):
    def commands(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*words, "--help"])
        below = re.findall(r"^ {4}([a-z][\w-]*)", capsys.readouterr().out.partition("\n  COMMAND\n")[2], re.MULTILINE)
        return [command for word in below for command in commands(*words, word)] or [" ".join(words)]

    monkeypatch.setenv("NO_COLOR", "1")
    assert sorted(first_column("\n".join(sections("commands.md").values()))) == sorted(commands())


def test_the_map_has_the_enforced_import_order():
    *packages, _ = PROJECT["tool"]["importlinter"]["contracts"][0]["layers"]
    packages = [name for layer in packages for name in layer.split(" : ")]
    assert first_column(sections("code-map.md")["Packages"])[: len(packages) + 1] == [*packages, "mev_wan"]


def test_the_map_has_the_projects_versions_and_extras():
    project, text = PROJECT["project"], sections("code-map.md")["Supported versions"]
    assert sorted(first_column(text)) == sorted(project["optional-dependencies"])

    libraries, _, versions = (line.strip("| ").lower().split(" | ") for line in text.strip().splitlines()[:3])
    required = [
        f"python{project['requires-python']}",
        *project["dependencies"],
        *project["optional-dependencies"]["dev"],
    ]
    lowest = dict(re.findall(r"^([\w-]+)>=([\d.]+)", "\n".join(required), re.MULTILINE))
    assert [version.partition("+")[0] for version in versions] == [lowest[library] for library in libraries]
