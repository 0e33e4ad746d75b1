from dataclasses import replace

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session", params=["sdpa", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def no_backend_override(monkeypatch):
    monkeypatch.delenv("MEV_KERNELS_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def quick_interpreter():
    """Skip two costs of Triton's interpreter that change no result, and together take most of its time."""
    try:
        from triton.runtime import interpreter
    except ImportError:
        yield
        return
    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def patch_the_language_once(function, *args, **kwargs):
        if function in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function)
        return call(function, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", patch_the_language_once)
        # Outside debug mode, the overflow checks are computed and never looked at.
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield
