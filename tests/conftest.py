import gc
import os
import signal
from pathlib import Path

import psutil
import pytest
import uvloop
from hypothesis import settings

import prism
from prism.weights.locate import locate
from tests.support.checkpoints import SMOLLM
from tests.support.processes import wait_until
from tests.support.tiny import Tiny

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(request):
    """Kernels and conversions last from one run to the next, but stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRISM_CACHE_DIR", str(request.config.cache.mkdir("prism")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _libuv_started():
    uvloop.new_event_loop().close()  # libuv opens a pipe for the whole process, which is no leak of Prism's


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    me = psutil.Process()
    before = me.num_fds()
    yield
    assert me.children(recursive=True) == []
    if me.num_fds() > before:
        gc.collect()
        wait_until(lambda: me.num_fds() <= before, 2)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny().write(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(scope="session")
def slow(tmp_path_factory):
    """A prompt of several thousand tokens takes it a second or more."""
    model = Tiny(kind="Q8_0", layers=6, width=512, hidden=1024, heads=8, kv_heads=4, head_size=64, context=32768)
    return model.write(tmp_path_factory.mktemp("models") / "slow.gguf")


@pytest.fixture
async def supervisor(tiny):
    async with prism.Supervisor(tiny, threads=2) as running:
        yield running


@pytest.fixture(scope="session")
def smollm(_own_cache):
    try:
        return locate(SMOLLM, None, lambda _: None)
    except prism.ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"SmolLM2 cannot be had: {error}")


@pytest.fixture(scope="session")
def shared():
    """Test data that belongs to others is kept beside the repository."""
    if not (folder := Path(__file__).parents[2] / "shared/data").exists():
        pytest.skip("the outside test data is not here")
    return folder
