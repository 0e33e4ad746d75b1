from tests.kernels.conftest import quick_interpreter  # noqa: F401 (it applies to every test here)
