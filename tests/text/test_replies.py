import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.text.reasoning import ReasoningSplitter
from prism.text.stops import StopStrings


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_however_it_is_cut(pieces, stops):
    whole, watcher, passed = "".join(pieces), StopStrings(stops), ""
    for piece in pieces:
        passed += "" if watcher.found else watcher.feed(piece)
    ends = [(end, -len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)]
    assert passed + watcher.flush() == (whole[: sum(min(ends))] if ends else whole)
    assert watcher.found == bool(ends)


def split(prompt, pieces):
    splitter = ReasoningSplitter(prompt)
    gains = [*map(splitter.feed, pieces), splitter.feed("", last=True)]
    return tuple(map("".join, zip(*gains, strict=True)))


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ("", " Hello.\n", ("", " Hello.\n")),
        ("", "\n<think>\nAdd them.\n</think>\n\nFour.", ("Add them.", "Four.")),
        ("", "<think>\n\n</think>\n\nFour.", ("", "Four.")),
        ("", "Use <think> and </think>.", ("", "Use <think> and </think>.")),
        ("", "<thi", ("", "<thi")),
        ("<think>\n", "First I </thi", ("First I </thi", "")),
        ("<think>\n", "<think>\nHm.</think>Yes.", ("Hm.", "Yes.")),
        (None, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_reasoning_is_told_from_content(prompt, output, expected):
    for pieces in [list(output), *([output[:cut], output[cut:]] for cut in range(len(output)))]:
        assert split(prompt, pieces) == expected
