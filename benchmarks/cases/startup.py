"""How long a new process takes to import the layers, or to print the command's help."""

import shutil
import subprocess
import sys
import sysconfig
from functools import partial

from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, UnavailableError, Workload
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig

TORCH, LAYERS, HELP = "import torch", "import mev_wan.nn", "mev-wan --help"


def contest(trial: Trial, rig: Rig) -> Contest:
    imports = [Contender(code, partial(_process, sys.executable, "-c", code)) for code in (TORCH, LAYERS)]
    note = "Each time is a whole process's, Python's own start and exit included."
    return Contest([*imports, Contender(HELP, _help)], note=note)


def _help() -> Workload:
    script = shutil.which("mev-wan", path=sysconfig.get_path("scripts")) or shutil.which("mev-wan")
    if script is None:
        raise UnavailableError("the mev-wan command is not installed")
    return _process(script, "--help")


def _process(*command: str) -> Workload:
    def run() -> Outputs:
        subprocess.run(command, capture_output=True, check=True)
        return []

    return Workload(run)
