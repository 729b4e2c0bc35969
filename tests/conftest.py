import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`folders(name)` is a model folder that transformers wrote for that entry of `MODELS`. Do not change it."""
    import functools

    from tests.tiny import MODELS, save_model

    return functools.cache(lambda name: save_model(tmp_path_factory.mktemp(name), MODELS[name]))
