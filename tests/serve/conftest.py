from contextlib import asynccontextmanager

import pytest

import prism
from prism.serve import App
from tests.support.server import hosting


@pytest.fixture
async def client(supervisor):
    async with hosting(App(supervisor)) as client:
        yield client


@pytest.fixture
def served():
    @asynccontextmanager
    async def serve(model, settings=None, **options):
        async with (
            prism.Supervisor(model, threads=2, **options) as supervisor,
            hosting(App(supervisor, **settings or {})) as client,
        ):
            yield supervisor, client

    return serve
