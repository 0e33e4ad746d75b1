"""Process-wide settings that only a command may change: other libraries' output and imports, and the GC."""

import atexit
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# What importing torchao logs, by logger. diffusers and transformers import it whether or not a model is quantised.
_IMPORT_NOISE = {
    "torchao": ("Skipping import of cpp extensions", "Failed to load"),
    "torch.utils._pytree": ("%s is an Enum subclass",),
    "diffusers.quantizers.torchao.torchao_quantizer": ("Unable to import `torchao` Tensor objects",),
}
# diffusers' and transformers'. A slow load gets one label and leaves nothing behind. The Hub's download bars stay.
_IF_SLOW = {"desc": "Loading the model", "delay": 5, "leave": False}
_LOADING_BARS: dict[str, dict[str, Any]] = {
    "Loading pipeline components...": _IF_SLOW,
    "Loading checkpoint shards": _IF_SLOW,
    "Loading weights": {"disable": True},
    "Writing model shards": {"disable": True},
}


def set_up_process() -> None:
    for name in _IMPORT_NOISE:
        logging.getLogger(name).addFilter(lambda record: not str(record.msg).startswith(_IMPORT_NOISE[record.name]))
    if not sys.warnoptions:  # deprecations are addressed to programmers, who can ask for them with PYTHONWARNINGS
        warnings.simplefilter("ignore", FutureWarning)
    tqdm.__init__ = _start_bar  # type: ignore[method-assign,assignment]
    # Scanning all that torch and diffusers import, as it grows and again at exit, takes seconds and frees little.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_exit_without_collecting)


@contextmanager
def hiding_unused_packages(setups: Collection[Any]) -> Iterator[None]:
    """diffusers and transformers import these if they are installed, which takes a second or more."""
    folders = [setup.model_folder() for setup in setups]
    configs = b"".join(path.read_bytes() for folder in folders for path in folder.path.glob("*/*config.json"))
    used = {
        "peft": any(setup.loras for setup in setups) or any(folder.merged_lora for folder in folders),
        "scipy": re.search(rb'"use_beta_sigmas"\s*:\s*true', configs),
        "torchao": b"quantization_config" in configs,
    }
    hidden: dict[str, Any] = {package: None for package in used if not used[package] and package not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for package in hidden:
            del sys.modules[package]


def _exit_without_collecting() -> None:
    """Runs after the other libraries' exit handlers. Triton's bindings would list the uncollected objects as leaks."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _start_bar(bar: Any, *items: Any, start: Any = tqdm.__init__, **options: Any) -> None:
    """Changes the loading bars by their labels, since the libraries' own switches would take seconds to import."""
    start(bar, *items, **options | _LOADING_BARS.get(options.get("desc", ""), {}))
