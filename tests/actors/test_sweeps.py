"""Harm at every step of an exchange, and random sequences of calls and faults. Bystanders must not notice."""

import itertools
import os
import signal
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import prism
from prism.actors.actor import Actor
from tests.support.processes import eventually

TURN = {"turn": "x" * 42, "max_tokens": 6}  # the reply crosses into a second cache block


def at_step(patch, pid, step, act):
    """Call `act` just before the host sends or takes the actor's message number `step`."""
    counter, send, handle = itertools.count(), Actor._send, Actor._handle

    def wrap(method):
        def wrapped(actor, message):
            if actor.pid == pid and next(counter) == step:
                act()
            return method(actor, message)

        return wrapped

    patch.setattr(Actor, "_send", wrap(send))
    patch.setattr(Actor, "_handle", wrap(handle))
    return counter


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("harm", ["cancel", signal.SIGKILL, signal.SIGSTOP], ids=str)
async def test_harm_at_every_step(tiny, harm):
    async with prism.Supervisor(tiny, hang_timeout=0.5) as supervisor, anyio.create_task_group() as group:
        solo = await supervisor.complete("bystander", seed=2, max_tokens=50)

        async def bystander():
            while True:
                assert (await supervisor.complete("bystander", seed=2, max_tokens=50)).token_ids == solo.token_ids

        async def attempt(step):
            async with supervisor.session(seed=1) as session:
                with pytest.MonkeyPatch.context() as patch, anyio.CancelScope() as scope, suppress(prism.SessionFault):
                    act = scope.cancel if harm == "cancel" else partial(os.kill, session.pid, harm)
                    counter = at_step(patch, session.pid, step, act)
                    async with session.stream(**TURN) as events:
                        await events.drain()
                assert len(session.history) in (0, 2)
                if harm != "cancel":
                    await session.reset(keep_history=True)
                while len(session.history) < 4:
                    await session.send(**TURN)
                return session.history, next(counter)

        expected, steps = await attempt(None)
        assert steps >= 12
        group.start_soon(bystander)
        for step in range(steps):
            assert (await attempt(step))[0] == expected
        group.cancel_scope.cancel()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_random_sequences(tiny, backend):
    with (
        start_blocking_portal(backend) as portal,
        portal.wrap_async_context_manager(prism.Supervisor(tiny)) as supervisor,
    ):
        which = st.integers(0, 1)

        class Sessions(RuleBasedStateMachine):
            """Each session has a twin, which gets only the calls that commit."""

            def __init__(self):
                super().__init__()
                self.stack, self.latched = ExitStack(), [False, False]
                opened = (portal.wrap_async_context_manager(supervisor.session(seed=n % 2)) for n in range(4))
                sessions = list(map(self.stack.enter_context, opened))
                self.sessions, self.twins = sessions[:2], sessions[2:]

            def teardown(self):
                self.stack.close()

            def attempt(self, n, call, error=None):
                if expected := prism.SessionFault if self.latched[n] else error:
                    with pytest.raises(expected):
                        portal.call(call, self.sessions[n])
                else:
                    assert portal.call(call, self.sessions[n]) == portal.call(call, self.twins[n])

            @rule(n=which, text=st.text(min_size=1, max_size=40), raw=st.booleans())
            def send(self, n, text, raw):
                async def call(session):
                    return (await (session.complete if raw else session.send)(text, max_tokens=5)).token_ids

                self.attempt(n, call)

            @rule(n=which, read=st.integers(0, 4), keep=st.booleans())
            def leave_early(self, n, read, keep):
                async def call(session):
                    async with session.stream("Go on", ignore_eos=True) as events:
                        said = [await anext(events) for _ in range(read)]
                        if keep:
                            events.stop()
                    return said

                self.attempt(n, call)

            @rule(n=which, seconds=st.sampled_from([0.001, 0.005, 0.02]))
            def miss_a_deadline(self, n, seconds):
                self.attempt(n, lambda s: s.send("Go on", ignore_eos=True, timeout=seconds), prism.DeadlineExceeded)

            @rule(n=which)
            def overflow(self, n):
                self.attempt(n, lambda session: session.send("x" * 9000), prism.ContextOverflow)

            @rule(n=which, number=st.sampled_from([signal.SIGKILL, signal.SIGABRT]))
            def kill(self, n, number):
                if not self.latched[n]:
                    os.kill(self.sessions[n].pid, number)
                    portal.call(eventually, lambda: self.sessions[n].fault)
                    self.latched[n] = True

            @rule(n=which, keep=st.booleans())
            def reset(self, n, keep):
                portal.call(partial(self.sessions[n].reset, keep_history=keep))
                if not keep:
                    portal.call(self.twins[n].reset)
                self.latched[n] = False

            @invariant()
            def twins_agree(self):
                assert [session.history for session in self.sessions] == [twin.history for twin in self.twins]
                assert [session.fault is not None for session in self.sessions] == self.latched

        run_state_machine_as_test(Sessions, settings=settings(max_examples=15, stateful_step_count=25))
