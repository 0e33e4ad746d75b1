"""Under torchrun: each argument is a `mev-wan train` command line, as JSON. One launch spares each the imports."""

import json
import sys
from pathlib import Path

from mev_wan.cli import main

PLUGIN = str(Path(__file__).parents[2] / "bindings.py")
sys.exit(any(main(["--plugin", PLUGIN, "train", *json.loads(words)]) for words in sys.argv[1:]))
