"""The figures, against a server whose delays are known. A busy machine can only add to a delay."""

import socket
import statistics
from itertools import pairwise

import pytest

from prism import ModelError, RejectedInput
from prism.load import LoadTest
from tests.support.stand_in import standing_in

QUICK = {"sessions": 2, "duration": 0.5, "warmup": 0, "output_tokens": 5, "prompt_tokens": 3, "turns": 2}


async def loaded(behaviour, **options):
    async with standing_in(**behaviour) as server:
        report = await LoadTest(**QUICK | options).run(server.url)
    return report, report.levels[-1], server


async def test_known_delays_are_measured():
    behaviour = {"first": 0.2, "gap": 0.04, "words_in_piece": 2}
    report, level, server = await loaded(behaviour, sessions=4, duration=1.6, warmup=0.1, output_tokens=12, turns=1)
    medians = {name: spread.p50 for name, spread in level.latency.items()}
    assert medians.pop("queue") < 0.02 and medians.pop("longest_gap") >= 0.039
    assert medians == pytest.approx({"first_token": 0.2, "gap": 0.04, "per_token": 0.2 / 11, "total": 0.4}, rel=0.15)
    assert (level.tokens_per_sec, level.requests_per_sec) == pytest.approx((120, 10), rel=0.26)
    assert (level.tokens["generated"].mean, level.tokens["prompt"].mean) == (12, 3)
    assert [request.warmup for request in level.requests[:5]] == [True] * 4 + [False]
    assert (
        level.outcomes == {"ok": len(server.bodies) - 1 - 4}
        and level.latency["first_token"].count == level.outcomes["ok"]
    )
    assert level.latency["gap"].count == 5 * len(level.requests)
    assert level.fairness > 0.99 and report.passed and report.target["model"] == "stand-in"


async def test_a_conversation_has_its_prefix_its_history_and_its_pauses():
    _, level, server = await loaded({}, sessions=1, duration=0.8, turns=3, think_time=0.15, prefix_tokens=7)
    first, second, third = (body["messages"] for body in server.bodies[1:4])
    assert [message["role"] for message in third] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert (third[:4], second[:2]) == (second, first)
    assert [len(message["content"].split()) for message in second] == [7, 3, 5, 3]
    pauses = [later.due - earlier.due - earlier.total_secs for earlier, later in pairwise(level.requests)]
    assert min(pauses) == pytest.approx(0.15, abs=0.02) and server.bodies[1]["ignore_eos"]


async def test_own_prompts_are_sent_in_order(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("One\nTwo\n")
    _, _, server = await loaded({"first": 0.01}, sessions=1, prompts=path, model_name="mine")
    assert [body["messages"][0]["content"] for body in server.bodies[1:4]] == ["One", "Two", "One"]
    assert server.bodies[1]["model"] == "mine" and "ignore_eos" not in server.bodies[1]


async def test_a_stall_cannot_hide_behind_the_sessions():
    behaviour = {"first": 0.001, "gap": 0, "stall": (3, 2, 0.6)}
    report, level, _ = await loaded(
        behaviour, sessions=1, rate=20, arrivals="constant", duration=1, slo="ttft:p80=0.2s"
    )
    assert [request.due for request in level.requests] == pytest.approx([index / 20 for index in range(20)])
    assert level.latency["gap"].max >= 0.59 > 10 * level.latency["gap"].p50
    waits = [request.first_token_secs for request in level.requests[3:9]]
    assert all(wait >= 0.55 - index / 20 for index, wait in enumerate(waits))
    assert level.requests[3].queue_secs >= 0.55 and report.objective_met is False and not report.passed
    assert 0 < level.good_tokens_per_sec <= 0.65 * level.tokens_per_sec


async def test_waits_that_never_end_are_counted():
    options = {"sessions": 1, "rate": 10, "arrivals": "constant", "drain": 0.2, "slo": "gap:max=0.5s"}
    report, level, _ = await loaded({"first": 0, "stall": (1, 2, 60)}, **options)
    assert level.outcomes == {"unfinished": 5} and level.latency["gap"].max > 0.5
    assert min(level.latency[name].max for name in ("queue", "first_token", "total")) >= 0.59
    assert report.problems == ["the objective was missed at 10 requests/s", "no request finished"]
    _, level, _ = await loaded({"stall": (1, 0, 60)}, sessions=1, timeout=0.6)
    assert level.errors == {"timeout": 1} and level.latency["first_token"].max >= 0.6


async def test_poisson_arrivals_follow_the_seed():
    _, level, server = await loaded({"first": 0.02, "gap": 0}, sessions=64, rate=400, duration=0.75)
    _, again, _ = await loaded({}, sessions=64, rate=400, duration=0.1)
    dues = [request.due for request in level.requests]
    between = [later - earlier for earlier, later in pairwise(dues)]
    assert (statistics.fmean(between), statistics.stdev(between)) == pytest.approx((1 / 400, 1 / 400), rel=0.25)
    assert [request.due for request in again.requests] == [due for due in dues if due < 0.1]
    assert all(sent - server.times[0] >= due for sent, due in zip(server.times[1:], dues, strict=True))


async def test_the_search_finds_the_seats():
    behaviour = {"seats": 5, "first": 0, "gap": 0.1}
    report, _, _ = await loaded(behaviour, sessions=16, search=True, slo="first_token:max=250ms", duration=0.1)
    assert (report.most_sessions, report.passed) == (5, True)
    verdicts = {level.sessions: level.objective_met for level in report.levels}
    assert verdicts == {1: True, 2: True, 4: True, 5: True, 6: False, 8: False}
    report, _, _ = await loaded({}, search=True, slo="first_token=1ms", duration=0.1)
    assert (report.most_sessions, report.passed, len(report.levels)) == (0, False, 1)


async def test_refusals_are_counted_and_miss_an_objective():
    report, level, server = await loaded({"refuse_every": 3}, slo="ttft=9s")
    assert level.errors == {"http_429": (len(server.bodies) - 1) // 3}
    assert [verdict.met for verdict in level.objective] == [True, False] and not report.passed
    assert (await loaded({"refuse_every": 3}, slo="errors=40%"))[0].passed


async def test_a_server_that_hangs_up_after_each_reply_has_no_errors():
    report, level, _ = await loaded({"first": 0, "gap": 0, "hangs_up": True}, duration=0.1)
    assert report.passed and not level.errors


PIECE = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'


@pytest.mark.parametrize(
    ("raw", "outcome"),
    [
        (PIECE, "disconnected"),
        (PIECE + b'data: {"error": {"message": "no"}}\n\n', "stream_error"),
        (b"data: <html>\n\n", "bad_reply"),
        (b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', "bad_reply"),
        (b"data: " + b"x" * (2 << 20), "bad_reply"),
        (
            b": ping\r\nevent: x\r\n" + PIECE.replace(b"\n", b"\r\n").replace(b"data: ", b"data:") + b"data: [DONE]",
            "ok",
        ),
    ],
    ids=range(6),
)
async def test_streams_of_other_shapes(raw, outcome):
    _, level, _ = await loaded({"first": 0, "gap": 0, "raw": raw}, sessions=1, duration=0.05)
    assert set(level.outcomes) == {outcome}


FAULTY = {"sessions": 4, "duration": 0.8, "output_tokens": 10, "fault_rate": 5}


async def test_faults_on_a_sound_server_harm_nobody(monkeypatch):
    monkeypatch.setattr("prism.load_testing.faults.SLOW_SECONDS", 0.3)
    report, level, server = await loaded({"first": 0.01}, **FAULTY, faults="cancel,deadline,slow-reader")
    assert {fault.kind for fault in level.faults} == {"cancel", "deadline", "slow"}
    dropped = [fault for fault in level.faults if fault.kind != "slow"]
    assert level.outcomes["faulted"] == len(dropped) >= server.dropped > 0
    assert all(0 <= fault.notice_secs <= fault.recover_secs - 0.01 for fault in dropped)
    assert (report.bystanders_harmed, report.replies_checked) == (0, level.outcomes["ok"])
    assert level.latency["gap"].max < 0.3 <= max(one.total_secs for one in level.requests if one.fault == "slow")


@pytest.mark.parametrize("fragile", ["wrong", "break"])
async def test_harm_is_found(fragile):
    report, level, _ = await loaded(
        {"first": 0.01, "gap": 0.005, "fragile": fragile}, **FAULTY | {"duration": 0.4}, faults="cancel"
    )
    harmed = [request for request in level.requests if request.harmed]
    assert report.bystanders_harmed == len(harmed) > 0 and not report.passed
    for request in harmed:
        assert any(request.due - 0.1 <= fault.at <= request.due + request.total_secs for fault in level.faults)


async def test_replies_that_load_alone_changes_are_not_blamed_on_faults():
    report, _, _ = await loaded(
        {"first": 0.01, "gap": 0.005, "batched": True}, **FAULTY | {"duration": 0.3}, faults="cancel"
    )
    assert report.replies_different > 0 and (report.reproducible, report.bystanders_harmed) == (False, 0)


async def test_what_is_wrong_with_a_url_is_said_first():
    async with standing_in(key="secret", first=0) as server:
        for url, options, key, error, words in [
            (server.url, {"faults": "cancel,hang"}, "secret", RejectedInput, "hang .* not a URL"),
            (server.url, {}, "wrong", ModelError, "status 401"),
            (server.url, {}, "a\nb", RejectedInput, "API key"),
            (server.url + "/v2", {}, None, ModelError, "status 404"),
            (server.url.replace("//", "//me:secret@"), {}, None, RejectedInput, "no password"),
            ("http://", {}, None, RejectedInput, "needs a host"),
        ]:
            with pytest.raises(error, match=words):
                await LoadTest(**options).run(url, api_key=key)
        assert not server.bodies
        for path in ("/", "/v1/", "/v1/chat/completions"):
            report = await LoadTest(**QUICK | {"duration": 0.02}).run(server.url + path, api_key="secret")
            assert report.passed and "secret" not in repr(report)
    with socket.socket() as unheard, pytest.raises(ModelError, match="onnect"):
        unheard.bind(("127.0.0.1", 0))
        await LoadTest().run(f"http://127.0.0.1:{unheard.getsockname()[1]}")
