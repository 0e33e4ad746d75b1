"""What a command changes in its own process, and the library must not: other libraries' chatter, and the collector."""

import atexit
import gc
import logging
import os
import sys
import warnings
from importlib.machinery import PathFinder
from typing import Any

# What importing torchao logs, by logger. diffusers and transformers import it whether or not a model is quantised.
_IMPORT_NOISE = {
    "torchao": ("Skipping import of cpp extensions", "Failed to load"),
    "torch.utils._pytree": ("%s is an Enum subclass",),
    "diffusers.quantizers.torchao.torchao_quantizer": ("Unable to import `torchao` Tensor objects",),
}


def set_up_process() -> None:
    for name in _IMPORT_NOISE:
        logging.getLogger(name).addFilter(lambda record: not str(record.msg).startswith(_IMPORT_NOISE[record.name]))
    if not sys.warnoptions:  # deprecations are addressed to programmers, who can ask for them with PYTHONWARNINGS
        warnings.simplefilter("ignore", FutureWarning)
    sys.meta_path.insert(0, _LoadingBars())
    # Scanning all that torch and diffusers import, as it grows and again at exit, takes seconds and frees little.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_exit_without_collecting)


def _exit_without_collecting() -> None:
    """Runs after the other libraries' exit handlers. Triton's bindings would list the uncollected objects as leaks."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _LoadingBars:
    """Replaces diffusers' and transformers' bars on import, since importing them here would cost every command seconds.

    A slow load gets one label and leaves nothing behind. The Hub's download bars stay.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("diffusers.utils.logging", "transformers.utils.logging"):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        run_module = spec.loader.exec_module

        def run_and_replace(module: Any) -> None:
            run_module(module)
            ours = {"desc": "Loading the model", "delay": 5, "leave": False}
            changes, bar = ours if name.startswith("diffusers") else {"disable": True}, module.tqdm
            module.tqdm = lambda *items, **options: bar(*items, **options | changes)

        spec.loader.exec_module = run_and_replace
        return spec
