"""Under torchrun: each argument is a `mev-wan train` command line, as JSON."""

import json
import sys
from pathlib import Path

from mev_wan.cli import main

PLUGIN = str(Path(__file__).parents[2] / "bindings.py")
for words in sys.argv[1:]:
    assert main(["--plugin", PLUGIN, "train", *json.loads(words)]) == 0
