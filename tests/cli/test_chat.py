import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pexpect
import pytest

from tests.support.tiny import END_THINK, THINK, Tiny, scripted

PRISM = str(Path(sys.executable).with_name("prism"))
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def chat(*arguments, stdin=b"", **environment):
    command = [PRISM, "chat", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, env=os.environ | environment, check=False)


def test_one_answer_from_an_option_a_pipe_or_the_environment(tiny):
    expected = chat(tiny, "--prompt", "- two\nlines", "--seed", 1, "--max-tokens", 20, "--system", "S")
    assert re.fullmatch(rb"[a-z]{20}\n", expected.stdout) and b"tokens/s" in expected.stderr
    settings = {"PRISM_MODEL": str(tiny), "PRISM_SEED": "1", "PRISM_MAX_TOKENS": "20", "PRISM_SYSTEM": "S"}
    assert chat(stdin=b"\xef\xbb\xbf \r\n- two\r\nlines \r\n \t\r\n", **settings).stdout == expected.stdout


def test_piped_text_goes_before_the_prompt(tiny):
    def answer(*arguments, stdin=b""):
        result = chat(tiny, "--seed", 1, "--max-tokens", 8, *arguments, stdin=stdin)
        return result.stdout, re.search(rb"prompt of (\d+)", result.stderr)[1]

    assert answer("--prompt", "Sum up.", stdin=b"Some notes\n") == answer("--prompt", "Some notes\n\nSum up.")


@pytest.mark.parametrize("redirection", ["<&-", "0>/dev/null"])
def test_a_prompt_needs_no_readable_stdin(tiny, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", PRISM, "chat", tiny, "--prompt", "Hi", "--max-tokens", "3"]
    assert re.fullmatch(rb"[a-z]{3}\n", subprocess.run(command, capture_output=True, check=True).stdout)


def test_text_is_utf8_in_an_ascii_locale(terminal, tmp_path):
    path = scripted([THINK, "é", END_THINK, "naïve ✓"]).write(tmp_path / "model.gguf")
    result = chat(path, "--prompt", "é", "--seed", -1, "--max-tokens", -1, **ASCII_LOCALE)
    assert result.stdout.decode() == "naïve ✓\n" and result.stderr.decode().startswith("é")
    assert b"prompt of 21 " in result.stderr  # two bytes, where U+FFFD for each would be six
    refused = chat(path, "--prompt", b"caf\xe9".decode(errors="surrogateescape"))
    assert refused.returncode == 2 and b"UTF-8" in refused.stderr
    child = terminal(path, **ASCII_LOCALE)
    child.sendline("é")
    child.expect("(?s)naïve ✓.*prompt of 21 ")


def test_a_chat_template_from_a_file(tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% if messages %}\né{{ messages[0].content }}\n{% endif %}\n", "utf-8-sig", newline="\r\n")
    assert b"prompt of 5 " in chat(tiny, "--prompt", "Hi", "--max-tokens", 1, "--chat-template", template).stderr
    missing = chat(tiny, "--prompt", "Hi", "--chat-template", tmp_path / "absent")
    assert missing.returncode == 2 and b"No such file" in missing.stderr


def test_exit_statuses(tiny, slow, tmp_path):
    model = Tiny()
    model.tensors["output_norm.weight"][0] = np.inf
    for arguments, stdin, status, words in [
        ([tiny, "--temperature", "hot"], b"Hi", 2, b"hot"),
        ([tiny, "--temperature", "-1"], b"Hi", 2, b"temperature"),
        ([tiny], b" \n", 2, b"empty"),
        ([tiny], b"Hi" + b"\n" * (8 << 20) + b"more", 2, b"limit"),
        ([tiny], b"caf\xe9 noir", 2, b"UTF-8"),
        ([tiny, "--context", 20], b"Hi" * 20, 2, b"context holds 20"),
        ([tmp_path / "absent.gguf"], b"Hi", 3, b"absent.gguf: No such file"),
        ([slow, "--timeout", 0.1], b"x" * 30_000, 4, b"timeout"),
        ([model.write(tmp_path / "bad.gguf")], b"Hi", 5, b"non-finite"),
    ]:
        result = chat(*arguments, stdin=stdin)
        assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (status, b"", 1)
        assert words in result.stderr


def test_a_closed_pipe_ends_it_quietly(tiny):
    command = [PRISM, "chat", tiny, "--prompt", "Hi"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.fixture
def terminal():
    spawned = []

    def spawn(*arguments, **variables):
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"} | variables
        spawned.append(pexpect.spawn(PRISM, ["chat", *map(str, arguments)], env=environment, encoding="utf-8"))
        spawned[-1].expect("commands.*> ")
        return spawned[-1]

    yield spawn
    for child in spawned:
        child.close(force=True)


def test_a_conversation_on_a_terminal(slow, terminal):
    child = terminal(slow)

    def enter(line, pattern):
        child.sendline(line)
        child.expect(pattern)
        found = child.match
        child.expect("> ")
        return found

    child.sendline("Hi")
    child.expect("[a-z]{30}")
    child.sendintr()
    child.expect("tokens/s.*stopped.*> ")
    child.sendintr()
    child.expect("leaves.*> ")
    enter("new\x01/", "session 2")  # Ctrl-A goes to the start of the line
    enter("/switch 9", "1, 2")
    enter("/switch 1", "session 1")
    os.kill(int(enter("/status", r"\* +1 +idle +(\d+) ")[1]), signal.SIGKILL)
    enter("Hi", "(?s)SIGKILL.*needs /reset")
    enter("/reset", "is reset")
    enter("/status", r"\* +1 +idle +\d+ +0 ")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_escape_codes_do_not_reach_the_terminal(terminal, tmp_path):
    child = terminal(scripted(["\x1b]0;title\x07", "\u009b2J end"]).write(tmp_path / "model.gguf"))
    child.sendline("Hi")
    child.expect_exact("␛]0;title␇\ufffd2J end")


def test_markdown_is_rendered_on_a_terminal_and_left_alone_in_a_pipe(terminal, tmp_path):
    pieces = ["Some **bo", "ld** <b>x</b> &#x9b;&#27;[2J\n", "\n- one\n", "\n[a](http://b.test)"]
    path = scripted([THINK, "Hm.", END_THINK, *pieces]).write(tmp_path / "model.gguf")
    piped = chat(path, "--prompt", "Hi", "--think")
    assert piped.stdout == f"{''.join(pieces)}\n".encode() and piped.stderr.startswith(b"Hm.")
    child = terminal(path)
    child.sendline("Hi")
    child.expect("tokens/s")
    assert "\x1b[2mHm." in child.before and "Some \x1b[1mbold\x1b[0m <b>x</b>" in child.before
    assert "•" in child.before and "http://b.test" in child.before
    assert not any(code in child.before for code in ("\x1b[2J", "\x9b", "\x1b]"))


def test_think_and_schema(tmp_path):
    path, schema = scripted([THINK, "a", "b", END_THINK, "c"]).write(tmp_path / "model.gguf"), tmp_path / "schema.json"
    schema.write_text('\n{"const":\n"å"}\n', encoding="utf-8-sig", newline="\r\n")
    result = chat(path, "--prompt", "Hi", "--think", 2, "--schema", schema)
    assert (json.loads(result.stdout), result.stderr.split()[0]) == ("å", b"a")
    schema.write_text("{\n,}")
    for arguments, words in ((["--schema", schema], b"line 2"), (["--think", "hard"], b"hard")):
        result = chat(path, "--prompt", "Hi", *arguments)
        assert result.returncode == 2 and words in result.stderr
