"""Using a pipeline and its modules in one call, while other threads may use them too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def taking_turns(pipe: Any) -> Iterator[None]:
    """Keep other threads from this pipeline's modules. Offload moves them, and step caches keep state on them."""
    modules = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    with ExitStack() as stack:
        for module in sorted(modules, key=id):  # in one order, as pipelines may share some modules
            stack.enter_context(_locks.setdefault(module, RLock()))
        yield


class StandIn:
    """An object as one call sees it: the same, but for some attributes. The object itself does not change."""

    def __init__(self, original: Any, replaced: dict[str, Any]) -> None:
        for name, value in {"stands_for": original, **replaced}.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)
