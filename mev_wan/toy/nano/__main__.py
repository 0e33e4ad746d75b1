from argparse import ArgumentParser
from pathlib import Path

from mev_wan.toy.nano.build import Budget, build_nano

parser = ArgumentParser(prog="python -m mev_wan.toy.nano", description="Train the nano model from nothing, on the CPU.")
parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
for name, default in Budget._field_defaults.items():
    parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"default: {default}")
arguments = vars(parser.parse_args())
if (out := arguments.pop("out")).exists():
    parser.exit(1, f"{out}: it exists; choose another --out\n")
if min(arguments.values()) < 1:
    parser.error("every number of steps or takes must be 1 or more")
build_nano(out, Budget(**arguments))
