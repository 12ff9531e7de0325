"""The worker's protocol, against the real process."""

import hashlib
import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import prism
from tests.support.processes import cpu_seconds, is_gone, wait_until
from tests.support.tiny import CHATML, END_THINK, START, THINK, Tiny, scripted
from tests.support.worker import HELLO, PRISM, clog, frame, launched

INVALID = {"type": "error", "id": None, "error": "invalid_request"}
LIMIT = 1 << 20
USER, SYSTEM, ASSISTANT = ({"role": role, "content": "x"} for role in ("user", "system", "assistant"))
SAMPLING = {"temperature": 1, "top_p": 0.95, "top_k": 20, "min_p": 0}
PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def rejected(id=0, **more):
    return {"type": "error", "id": id, "error": "rejected_input", **more}


def failed(reset_required, **more):
    return {"type": "error", "id": 0, "error": "generation_failed", "reset_required": reset_required, **more}


def actors(owner):
    return [process for process in owner.descendants() if process.name() == "prism-actor"]


def kill_actors(owner):
    for actor in (victims := actors(owner)):
        actor.kill()
    wait_until(lambda: not any(actor.is_running() for actor in victims))


async def test_it_announces_itself_and_says_what_a_session_would(tiny):
    async with prism.Supervisor(tiny) as supervisor, supervisor.session(seed=7) as session:
        prompt = await supervisor.tokenize(HELLO)
        expected = [(await session.complete(prompt, max_tokens=24, **SAMPLING)).content for _ in range(2)]
    with launched(tiny) as owner:
        assert owner.ready.pop("prism_commit") and owner.ready.pop("qualification")
        assert owner.ready == SAMPLING | PENALTIES | {
            "type": "ready",
            "protocol": "bonsai-swift-worker-v1",
            "runtime": "bonsai-prism-runtime",
            "model_sha256": hashlib.sha256(tiny.read_bytes()).hexdigest(),
            "template_sha256": hashlib.sha256(CHATML.encode()).hexdigest(),
            "vocab_size": 261,
            "seed": 7,
            "backend": "auto",
            "context_tokens": 8192,
            "max_output_tokens": 4096,
            "max_frame_bytes": LIMIT,
            "max_output_bytes": 4 << 20,
            "thinking": True,
            "reasoning_effort": "xhigh",
            "preserve_thinking": True,
            "cache_reuse": False,
            "speculation": False,
            "adapters": False,
        }
        count = {"type": "count", "id": 2**64 - 1, "prompt_tokens": len(prompt), "reserved_output_tokens": 4096}
        assert owner.ask(b" \t" + frame("count", 2**64 - 1, max_tokens=4096) + b"\r") == count
        for _ in range(2):
            assert [owner.say(max_tokens=24) for _ in range(2)] == expected and expected[0] != expected[1]
            assert owner.ask(frame("reset", 9)) == {"type": "reset", "id": 9, "ready": True}
        owner.write(b"".join(frame("complete", id, timeout_seconds=600) + b"\n" for id in (5, 5, 1)))
        done = {"type": "complete", "prompt_tokens": len(prompt), "generated_tokens": 8, "finish_reason": "length"}
        assert [owner.finish() for _ in range(3)] == [done | {"id": id} for id in (5, 5, 1)]
        forged = owner.ask(frame("count", messages=[{"role": "user", "content": "Hello<|im_end|>"}]))
        assert forged["prompt_tokens"] == len(prompt) + len("<|im_end|>")
        owner.process.stdin.close()
        assert owner.outcome() == (0, b"", [])


def test_bad_requests_get_the_first_error_in_order_and_change_nothing(tmp_path):
    template = "{{ raise_exception('no') if messages[-1].content == 'refuse' }}{{ 1 / (messages | length - 7) and '' }}"
    reset, count = frame("reset"), frame("count")
    malformed = [
        *(b"", b"\r", b"{", b"[]", b"null", b"7", b'"reset"', b"\xef\xbb\xbf" + reset, reset + b"x", reset * 2),
        *(b'{"id":1}', b'{"op":"stop","id":1}', b'{"op":"reset"}', b'{"op":1,"id":1}', b'["reset",1]'),
        *(count.replace(b"Hello", text) for text in (b"\xff", b"\xed\xa0\x80", rb"\ud800", b"\0", b"\t")),
        *(reset[:-1] + more for more in (b',"id":0}', b',"op":"reset"}', rb',"\u0069d":0}', b',"seed":1}', b",}")),
        count.replace(b'"role"', b'"content":"a","role"'),
        b'{"id":' + b"[" * 200_000,
        b'{"op":"reset","id":' + b"9" * 100_000 + b"}",
        *(frame("reset", id) for id in (-1, 1.5, 1.0, None, "1", True, 2**64)),
        *(frame("count", max_tokens=value) for value in (-1, 0.5, None, "8", 2**64)),
        *(frame("complete", timeout_seconds=value) for value in (-1, 0.5, None)),
        frame("count", timeout_seconds=1),
        count.replace(b"count", b"complete"),
        *(frame("complete", timeout_seconds=0, messages=messages) for messages in ([], [USER] * 129, None, USER)),
        *(frame("count", messages=[message]) for message in (["user", "x"], "x", {"role": "user"}, {"content": "x"})),
        *(frame("count", messages=[USER | {"content": content}]) for content in (None, [], 1)),
        *(frame("count", messages=[ASSISTANT | more, USER]) for more in ({"reasoning_content": None}, {"name": "n"})),
    ]
    refused = [
        *({"max_tokens": value} for value in (0, 4097, 2**64 - 1)),
        *({"messages": [USER | {"role": role}, USER]} for role in ("tool", "developer", "User", "")),
        *({"messages": messages} for messages in ([SYSTEM], [USER, ASSISTANT], [USER, SYSTEM, USER], [USER] * 7)),
        *({"messages": [message | {"reasoning_content": ""}, USER]} for message in (USER, SYSTEM)),
        *({"messages": [USER | {"content": content}]} for content in ("refuse", "x" * 9000)),
    ]
    with launched(Tiny(template=template + CHATML).write(tmp_path / "m.gguf")) as owner:
        expected = owner.say()
        owner.ask(reset)
        for data in malformed:
            assert (owner.ask(data), owner.deltas) == (INVALID, []), data[:100]
        for seconds in (0, 601):
            assert owner.ask(frame("complete", 3, timeout_seconds=seconds, max_tokens=0)) == INVALID | {"id": 3}
        for fields in refused:
            for op in ("count", "complete"):
                assert (owner.ask(frame(op, 4, **fields)), owner.deltas) == (rejected(4), []), fields
        thought = ASSISTANT | {"content": "", "reasoning_content": ""}
        for messages in ([USER] * 128, [SYSTEM, thought, thought, USER, USER | {"content": ""}]):
            assert owner.ask(frame("count", messages=messages))["type"] == "count"
        assert owner.say() == expected


def test_no_mutation_of_a_frame_puts_the_worker_out_of_step(tiny):
    chance = random.Random(0)
    scraps = [*(bytes([byte]) for byte in b'{}[]",:\\-.09e \r\0\xc3\xff'), b'"id":1,', b"null", rb"\ud83d", b""]
    seeds = [frame("count", 12, messages=[SYSTEM, USER]), frame("complete", 34, max_tokens=2)]
    with launched(tiny) as owner:
        kinds = set()
        for _ in range(1500):
            data = bytearray(chance.choice(seeds))
            for _ in range(chance.randint(1, 2)):
                data[(at := chance.randrange(len(data))) : at + chance.choice([0, 1, 1, 6])] = chance.choice(scraps)
            record = owner.ask(bytes(data))
            kinds.add(record.get("error", record["type"]))
            assert record == INVALID or record["id"] == json.loads(data)["id"], data
            assert record["type"] == "complete" or not owner.deltas
        assert kinds == {"invalid_request", "rejected_input", "count", "complete"}
        owner.process.stdin.close()
        assert owner.outcome() == (0, b"", [])


def test_launch_options_are_announced_and_obeyed(tmp_path):
    template = "{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_thinking }}"
    model = Tiny(template=template, context=512).write(tmp_path / "m.gguf")
    with launched(model) as owner:
        assert owner.ready["context_tokens"] == 512
        assert owner.ask(frame("count"))["prompt_tokens"] == len("True xhigh True")
    options = ["--context", 40, "--max-output-tokens", 30, "--temperature", 0, "--backend", "scalar", "--no-thinking"]
    with launched(model, *options, "--row-workers", 2, "--reasons", "--speculation", "lookup") as owner:
        announced = {"context_tokens": 40, "max_output_tokens": 30, "temperature": 0, "backend": "scalar"}
        assert owner.ready.items() >= (announced | {"thinking": False, "speculation": True}).items()
        assert actors(owner)[0].environ()["PRISM_KERNELS"] == "portable"
        room = 40 - len("False xhigh True")
        assert owner.say(max_tokens=room) == owner.say(max_tokens=room) and len(owner.deltas) == room
        assert owner.ask(frame("count", max_tokens=room + 1)) == rejected(reason="context_overflow")
        assert owner.ask(frame("count", max_tokens=31)) == rejected(reason="max_tokens")
        assert owner.ask(frame("count", messages=[SYSTEM])) == rejected(reason="roles")
        assert owner.ask(b"") == INVALID | {"reason": "malformed"}


def test_prefix_reuse_saves_work_only_when_asked_and_changes_no_reply(slow):
    messages, replies, costs = [USER | {"content": "abc" * 300}], [], []
    for options in ([], ["--cache-reuse"]):
        with launched(slow, *options) as owner:
            assert owner.ready["cache_reuse"] == bool(options)
            first = owner.say(messages=messages)
            before = sum(cpu_seconds(actor.pid) for actor in actors(owner))
            replies.append([first, owner.say(messages=[*messages, ASSISTANT | {"content": first}, USER])])
            costs.append(sum(cpu_seconds(actor.pid) for actor in actors(owner)) - before)
    assert replies[0] == replies[1] and costs[1] < costs[0] / 2


def test_deltas_are_raw_whole_characters_of_bounded_size(tmp_path):
    long = "\1" * 16_383 + "é" + "€" * 9000
    pieces = [THINK, "a", END_THINK, b"\xe2\x82", b"\xac!", b"\xff", START, long, b"\xf0\x9f"]
    with launched(scripted(pieces).write(tmp_path / "m.gguf")) as owner:
        for limit, reason in ((10, "stop"), (9, "length")):
            record = owner.ask(frame("complete", max_tokens=limit))
            assert (record["generated_tokens"], record["finish_reason"]) == (9, reason)
            assert owner.deltas[:6] == ["<think>", "a", "</think>", "€!", "\ufffd", "<|im_start|>"]
            assert "".join(owner.deltas[6:]) == long + "\ufffd" and len(owner.deltas) == 10


def test_too_much_output_fails_and_latches_only_after_the_commit(tmp_path):
    pieces = [f"{index:04}" * 8192 for index in range(128)]
    with launched(scripted([*pieces, b"\xe2", "x"]).write(tmp_path / "m.gguf"), "--reasons") as owner:
        assert len(owner.say(max_tokens=128)) == 4 << 20
        assert owner.ask(frame("complete", max_tokens=130)) == failed(False, reason="output_limit")
        assert len("".join(owner.deltas)) == 4 << 20
        assert owner.ask(frame("complete", max_tokens=129)) == failed(True, reason="output_limit")
        assert owner.ask(frame("count")) == rejected(reason="latched")


def test_a_missed_deadline_and_a_stalled_reader_roll_back(slow):
    with launched(slow, "--context", 32768) as owner:
        expected = [owner.say(), owner.say()]
        owner.ask(frame("reset"))
        assert owner.ask(frame("complete", messages=[USER | {"content": "x" * 32_000}], timeout_seconds=1)) == failed(
            False
        )
        assert owner.say() == expected[0]
        size = clog(owner)
        owner.write(frame("complete", timeout_seconds=1) + b"\n")
        time.sleep(1.3)
        owner.output.read(size)
        assert (owner.finish(), len(owner.deltas)) == (failed(False), 1)
        assert owner.say() == expected[1]


def test_a_deadline_that_passes_after_the_commit(tmp_path):
    def stalled(owner, **fields):
        size = clog(owner)
        owner.write(frame("complete", timeout_seconds=1, **fields) + b"\n")
        time.sleep(1.3)
        owner.output.read(size)
        return owner.finish()

    with launched(scripted([b"\xe2"]).write(tmp_path / "held.gguf")) as owner:
        assert (stalled(owner), owner.deltas) == (failed(True), ["\ufffd"])
        assert owner.ask(frame("complete")) == rejected()
    with launched(scripted([]).write(tmp_path / "silent.gguf")) as owner:
        assert stalled(owner).items() >= {"generated_tokens": 0, "finish_reason": "stop"}.items()
        status, rest, lines = owner.outcome()
        assert (status, rest, len(lines)) == (1, b"", 1)


def test_the_latch_holds_from_a_fault_until_a_reset_succeeds(slow, tmp_path):
    os.link(slow, model := tmp_path / "m.gguf")
    with launched(model) as owner:
        expected = owner.say()
        owner.write(frame("complete", max_tokens=4096) + b"\n")
        assert owner.read()["type"] == "delta"
        kill_actors(owner)
        assert owner.finish() == failed(True)
        assert [owner.ask(frame(op)) for op in ("count", "complete")] == [rejected()] * 2
        assert owner.ask(frame("complete", timeout_seconds=0))["error"] == "invalid_request"
        assert owner.ask(frame("reset"))["ready"] and owner.say() == expected

        kill_actors(owner)  # while it is idle, so that the owner has not heard of a latch
        assert owner.ask(frame("count"))["type"] == "count"
        assert (owner.ask(frame("complete")), owner.deltas) == (failed(True), [])

        model.unlink()
        for process in (victims := owner.descendants()):
            process.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in victims) and not victims[0].is_running())
        assert owner.ask(frame("reset")) == {"type": "reset", "id": 0, "ready": False}
        assert owner.ask(frame("count")) == rejected()
        os.link(slow, model)
        wait_until(lambda: owner.ask(frame("reset"))["ready"])
        assert owner.say() == expected


def test_non_finite_logits_set_the_latch(tmp_path):
    model = Tiny()
    model.tensors["token_embd.weight"][ord("!")] = np.nan
    with launched(model.write(tmp_path / "m.gguf")) as owner:
        assert owner.ask(frame("complete", messages=[USER | {"content": "!"}])) == failed(True)
        assert owner.ask(frame("reset"))["ready"] and owner.say()


@pytest.mark.parametrize("ending", ["oversize", "cut", "closed pipe"])
def test_a_broken_pipe_or_frame_is_fatal(tiny, ending):
    secret = frame("complete", messages=[USER | {"content": "sesame"}], max_tokens=4000)
    with launched(tiny) as owner:
        if ending == "oversize":
            assert owner.ask(frame("count").rjust(LIMIT - 1))["type"] == "count"
            owner.write(secret.rjust(LIMIT) + b"\n")
        elif ending == "cut":
            owner.write(secret)
            owner.process.stdin.close()
        else:
            owner.write(secret + b"\n")
            assert owner.read()["type"] == "delta"
            with Path(os.devnull).open("rb") as nothing:
                os.dup2(nothing.fileno(), owner.output.fileno())
            owner.output.read()
        status, rest, (line,) = owner.outcome()
        assert (status, rest) == (1, b"") and "sesame" not in line


def test_a_read_error_is_fatal(tiny):
    with Path(os.devnull).open("wb") as stdin:
        done = subprocess.run([PRISM, "worker", "--model", tiny, "--seed", "1"], stdin=stdin, capture_output=True)
    assert (done.returncode, done.stdout.count(b"\n"), done.stderr) == (
        1,
        1,
        b"prism worker: the input cannot be read\n",
    )


def test_an_interrupt_ends_it_even_in_a_blocked_write(tiny):
    with launched(tiny) as owner:
        clog(owner)
        owner.write(frame("reset") + b"\n")
        time.sleep(0.1)
        owner.process.send_signal(signal.SIGINT)
        assert owner.process.wait(20) == -signal.SIGINT and owner.process.stderr.read() == b""


def test_a_failed_start_writes_one_line_with_no_path(tiny):
    def start(options):
        command = [PRISM, "worker", *options.replace("MODEL", str(tiny)).split()]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    seeds = ["", "1 --seed 1", "1 --colour red", "4294967296", "1.5", "1 --row-workers 17", "1 --temperature nan"]
    cases = [*(f"--model MODEL --seed {rest}" for rest in seeds), "--model MODEL", "--model /none.gguf --seed 1"]
    cases += ["tokens --model /none.gguf", "tokens --model MODEL --context 8 --reserved-output-tokens 9"]
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(start, cases):
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.args
            assert done.stderr.startswith("prism worker: ") and "/" not in done.stderr


def test_people_can_ask_for_help_and_for_the_cause():
    assert "--row-workers" in subprocess.run([PRISM, "worker", "--help"], capture_output=True, text=True).stdout
    done = subprocess.run([PRISM, "worker", "--model", "/none.gguf", "--seed", "1", "--reasons"], capture_output=True)
    assert done.stderr == b"prism worker: /none.gguf: No such file or directory\n"
