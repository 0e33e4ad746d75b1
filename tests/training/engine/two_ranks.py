"""Under torchrun: each argument is a `mev-wan train` command line, as JSON. One launch spares each the imports."""

import json
import sys

from mev_wan.cli import main

sys.exit(any(main(["train", *json.loads(words)]) for words in sys.argv[1:]))
