import functools
import gc
import importlib.util
import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, transformers would swap the oracle's code for kernels of the hub.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process that a test starts would compile the package again.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Workers whose threads spin on each other's cores are many times slower.

import pytest
import torch

from tests.interpreter import interpret_triton
from tests.process import speed_up

speed_up()
pytest.register_assert_rewrite("tests.tiny", "tests.kernels.compare")

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    interpret_triton()


@pytest.fixture(scope="module", autouse=True)
def data_cache(tmp_path_factory):
    """Keeps tokenised data out of the home folder. Every run lists the whole cache, so each module has its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_logstart():
    """Hides what is alive from the garbage collector, so that a test's collections walk only its own objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports whatever is left at the exit as a leak.


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture draws the same numbers whichever test asks first, and leaves that test's own draws alone."""
    if fixturedef.scope == "function":
        return (yield)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.default_generator.manual_seed(0)  # What a test draws must not depend on the tests before it.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def forked_ranks(monkeypatch):
    """`--nproc` takes its ranks from the fork server. CUDA does not survive that, so with a GPU they start afresh."""
    from tests.ranks import start_rank_from_server, start_server

    if not torch.cuda.is_available():
        start_server()
        monkeypatch.setattr("headrace.cli.launch.start_rank", start_rank_from_server)


@pytest.fixture(params=["own", pytest.param("portable", marks=pytest.mark.gpu)])
def tiles(request, monkeypatch):
    """The kernels' tiles: this GPU's own, and then those that every GPU but Hopper takes."""
    if request.param == "portable":
        monkeypatch.setattr("headrace.kernels.arch.is_hopper", lambda _: False)
    return request.param


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`folders(name)` is a model folder that transformers wrote for that entry of `MODELS`. Do not change it."""
    from tests.tiny import HEADLESS, MODELS, save_named

    @functools.cache
    def folder(name):
        if name not in MODELS | HEADLESS and name.startswith("qwen4"):
            pytest.skip("needs a newer transformers")
        with torch.random.fork_rng(devices=[]):  # Whether it was cached must not change the test's next draws.
            return save_named(tmp_path_factory.mktemp(name), name)

    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(name)` is a folder with that entry of `SEEING` and its image processor. Do not change it."""
    from tests.seeing import SEEING, processor_of
    from tests.tiny import save_model

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        processor_of(name).save_pretrained(path)
        with torch.random.fork_rng(devices=[]):
            return save_model(path, SEEING[name])

    return folder
