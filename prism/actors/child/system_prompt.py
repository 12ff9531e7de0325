"""Compute the supervisor's system prompt once, into cache pages that every actor inherits."""

import os
import time
from array import array
from contextlib import AbstractContextManager

from prism.actors.child.bounds import bounded
from prism.actors.child.forking import fork
from prism.actors.child.leases import Leases
from prism.generation.cache import TokenCache
from prism.generation.control import Confined
from prism.generation.model import LoadedModel
from prism.generation.turn import Generator
from prism.messages import ChatMessage
from prism.prompts import Prompt
from prism.replies import Event


class _HostlessControl:
    """A `Control` with no host."""

    is_alone = True

    def __init__(self, leases: Leases) -> None:
        self._leases = leases

    def pace(self) -> int:
        return self._leases.hold(time.sleep)

    def reserve(self, blocks: int) -> bool:
        return True

    def accept(self) -> None:
        """There is no call."""

    def emit(self, events: list[Event], prompt_tokens: int, tokens: int) -> None:
        """Nothing is generated."""

    def bounded(self) -> AbstractContextManager[None]:
        return bounded(self.pace)

    def enforcer(self) -> Confined:
        raise NotImplementedError("a system prompt has no constraint")


def prefill_system_prompt(model: LoadedModel, cache: TokenCache, system: str, leases: Leases, keep: list[int]) -> None:
    """Compute the system prompt into `cache`. If that fails, each session computes it for itself.

    The work needs threads and runs the template, so a fork does it, which keeps the descriptors in `keep`.
    """
    read_end, write_end = os.pipe()

    def work() -> None:
        with os.fdopen(write_end, "wb") as out:
            control = _HostlessControl(leases)
            tokens = Generator(model, cache, control).shared_prefix(Prompt([ChatMessage.of("system", system)]), "user")
            out.write(array("i", [len(tokens), *tokens]))
            if len(tokens) <= model.room:
                model.program.attach()
                cache.extend(tokens, control)
                cache.catch_up(control)
                leases.release()
                out.writelines(cache.export())

    pid = fork("prism-primer", work, [write_end, *keep])
    os.close(write_end)
    with os.fdopen(read_end, "rb") as file:
        data = memoryview(file.read())
    if os.waitpid(pid, 0)[1] == 0:
        count = data[:4].cast("i")[0]  # then come that many tokens, and then the cache
        end = 4 + 4 * count
        if count > model.room:
            raise model.overflow(count)
        cache.inherit(data[4:end].cast("i").tolist(), data[end:])
