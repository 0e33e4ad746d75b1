"""Reading what a run left in its folder."""

import csv

from safetensors.torch import load_file


def logged(run, column, version=0):
    rows = csv.DictReader((run / "logs" / f"version_{version}" / "metrics.csv").read_text().splitlines())
    return [float(row[column]) for row in rows if row[column]]


def weights(adapter):
    return load_file(adapter / "adapter.safetensors")
