"""Run a supervisor for a command, with progress bars while its model loads."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from prism.actors.supervisor import Supervisor
from prism.cli.terminal import progress_bars
from prism.options.supervisor import SupervisorOptions


@asynccontextmanager
async def supervising(model: str, options: SupervisorOptions) -> AsyncIterator[Supervisor]:
    """Load the model, and keep its supervisor running for the length of the block."""
    async with AsyncExitStack() as stack:
        with progress_bars() as progress:
            supervisor = await stack.enter_async_context(Supervisor(model, progress=progress, **options))
        yield supervisor
