import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """These tests build many models, and each full collection would walk all of torch and diffusers again."""
    gc.freeze()
    yield
    gc.unfreeze()
