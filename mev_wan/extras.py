"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from mev_wan.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'this needs {error.name}, from the "{extra}" extra. In mev-wan\'s folder, run: pip install ".[{extra}]"'
        ) from None
