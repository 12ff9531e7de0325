import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import RejectedInput
from prism.load_testing.prompts import MAX_FILE_BYTES, read_prompts


def user(text):
    return {"role": "user", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [SYSTEM, user("Héllo"), {"role": "assistant", "content": "Hi", "weight": 0}, user("Two\nlines")]
SHAREGPT = [
    {"From": name, "Value": message["content"]}
    for name, message in zip(["System", "Human", "GPT", "human"], MESSAGES, strict=True)
]
TURNS = [[SYSTEM, user("Héllo")], [user("Two\nlines")]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, data):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(str(folder / name))

    return read


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.json", "a", "a.jsonl.txt"])
@pytest.mark.parametrize("record", [{"messages": MESSAGES}, {"id": 1, "Conversations": SHAREGPT}, MESSAGES])
@pytest.mark.parametrize(
    "form", ["{0}\n{0}", "\ufeff\r\n {0} \r\n\t\r\n{0}\r\n\r\n", "{0}\r{0}\r", "\ufeff{0}\n\ufeff{0}"]
)
def test_json_lines_as_they_are_saved(read, name, record, form):
    assert read(name, form.format(json.dumps(record, ensure_ascii=False))) == [TURNS, TURNS]


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_document(read, indent):
    assert read("a.json", json.dumps([{"conversations": SHAREGPT}] * 2, indent=indent)) == [TURNS, TURNS]
    assert read("a.json", json.dumps({"messages": MESSAGES}, indent=indent)) == [TURNS]
    assert read("a.json", json.dumps(MESSAGES, indent=indent)) == [TURNS]
    assert read("a.json", json.dumps(["a", "b"], indent=indent)) == [[[user("a")]], [[user("b")]]]


def test_text_is_a_prompt_a_line(read):
    lines = ["{name} is what?", "[1, 2]", "a\u2028b", '"Quoted"']
    assert read("a.txt", "\ufeff" + " \r\n\r\n".join(lines)) == [[[user(line)]] for line in lines]


def test_calls_of_tools_stay_with_their_results(read):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    messages = [user("Go"), {"role": "assistant", "content": None, "tool_calls": calls}]
    messages += [{"role": "tool", "content": "4", "tool_call_id": "1"}, {"role": "assistant", "content": "Four"}]
    ((turn,),) = read("a.jsonl", json.dumps({"messages": messages}))
    assert [message["role"] for message in turn] == ["user", "assistant", "tool"]


@given(st.lists(st.text(min_size=1).filter(lambda text: text == text.strip()), min_size=1, max_size=4), st.booleans())
def test_any_text_survives_json_lines(read, texts, escaped):
    data = "\n".join(json.dumps({"prompt": text}, ensure_ascii=escaped) for text in texts)
    assert read("a.jsonl", data) == [[[user(text)]] for text in texts]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"messages": [', "truncated"),
        (b"plain words", "malformed"),
        (b'{"question": "Why?"}', "one of the keys"),
        (b'{"messages": [{"role": "robot", "content": "x"}]}', "robot"),
        (b'{"messages": [{"role": "user", "content": 3}]}', "not valid"),
        (b'{"messages": [{"role": "assistant", "content": "x"}]}', "no message from the user"),
        (b'{"prompt": " "}', "no message from the user"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(RejectedInput, match=f"a.jsonl: line 3: .*{words}"):
        read("a.jsonl", b'\xef\xbb\xbf{"prompt": "Fine"}\r\n\r\n' + line + b'\r\n{"prompt": "Fine"}')


def test_bad_files(read, tmp_path):
    for name, data, words in [
        ("a.txt", " \n", "no prompts"),
        ("a.txt", "Hello".encode("utf-16"), "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
        ("a.json", '[\n{"prompt": "é"},\n{"prompt" "b"}\n]', "line 3"),
        ("a.json", '[\n{"prompt": "a"},\n{}\n]', "item 2"),
        ("a.jsonl", '[{"role": "user"\n{"prompt": "a"}', "line 1"),
    ]:
        with pytest.raises(RejectedInput, match=words):
            read(name, data)
    with (huge := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    for path, words in [(huge, "over the limit"), (tmp_path / "absent", "No such file"), (tmp_path, "directory")]:
        with pytest.raises(RejectedInput, match=words):
            read_prompts(str(path))
