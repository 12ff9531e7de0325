import math
import statistics
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import RejectedInput
from prism.load import LoadTest
from prism.load_testing.distributions import parse_count_distribution
from prism.load_testing.faults import schedule
from prism.load_testing.objective import Limit, parse_objective, percentiles
from prism.load_testing.plan import as_plan, loads
from prism.load_testing.workload import WORDS, Workload
from prism.text.tokenizer import Tokenizer
from prism.weights.file import ModelFile


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"session": 2}, "unknown option 'session'"),
        ({"sessions": 0}, "sessions cannot be 0"),
        ({"sessions": "2,x"}, "sessions cannot be"),
        ({"sessions": 5000}, "up to 2048"),
        ({"rate": "nan"}, "rate cannot be"),
        ({"rate": 2, "sessions": [1, 2]}, "one number"),
        ({"duration": 0}, "duration cannot be 0"),
        ({"duration": math.nan}, "duration cannot be nan"),
        ({"duration": math.inf}, "duration cannot be inf"),
        ({"search": True}, "needs an slo"),
        ({"search": True, "slo": "gap=1s", "rate": 2}, "takes no rate"),
        ({"faults": "kill,melt"}, "unknown fault 'melt'"),
        ({"fault_rate": 2}, "needs faults"),
        ({"slo": "gap=100"}, "slo cannot have 'gap=100'"),
        ({"slo": "speed=1s"}, "slo cannot have"),
        ({"slo": "gap:p101=1s"}, "slo cannot have"),
        ({"slo": "errors=1s"}, "slo cannot have"),
        ({"prompt_tokens": "9-3"}, "prompt_tokens cannot be"),
        ({"output_tokens": 0}, "output_tokens cannot be"),
        ({"think_time": -1}, "think_time cannot be"),
        ({"turns": 10**6}, "turns cannot be"),
        ({"turns": 1.5}, "turns cannot be 1.5"),
        ({"turns": "1.5-3"}, "turns cannot be '1.5-3': expected a whole number"),
        ({"output_tokens": "2.5"}, "output_tokens cannot be '2.5': expected a whole number"),
        ({"sessions": [1, 2.5]}, "sessions cannot be '1,2.5': expected whole numbers"),
        ({"prefix_tokens": 0.5}, "prefix_tokens cannot be 0.5"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(RejectedInput, match=words):
        LoadTest(**options)


def test_the_levels_of_load():
    assert loads(as_plan({})) == [(8, None)]
    assert loads(as_plan({"sessions": [4, 1]})) == loads(as_plan({"sessions": " 1, 4,"})) == [(1, None), (4, None)]
    assert [count for count, _ in loads(as_plan({"sessions": 12, "sweep": True}))] == [1, 2, 4, 8, 12]
    assert loads(as_plan({"rate": 4, "sweep": True})) == [(64, 0.5), (64, 1), (64, 2), (64, 4)]


@pytest.mark.parametrize("text", ["first_token:p99=500ms", "TTFT_p99 < 0.5 s", "p99 first-token<=.5s", "ttft=500ms,"])
def test_an_objective_as_people_write_it(text):
    assert parse_objective(text) == [Limit("first_token", 99, 0.5), Limit("errors", 100, 0)]


def test_an_objective_of_several_limits():
    expected = [Limit("gap", 99.9, 2), Limit("longest_gap", 100, 0.03), Limit("errors", 100, 0.015)]
    assert parse_objective("gap.p99.9=2s, longest_gap:max=30ms, errors=1.5%") == expected


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300), st.sampled_from([0, 25, 50, 75, 93.75, 100]))
def test_percentiles_are_numpys_by_nearest_rank(values, rank):
    assert percentiles(values, [rank]) == [np.percentile(values, rank, method="inverted_cdf")]


def test_a_rank_is_not_rounded_past():
    assert percentiles(range(1, 1001), [7, 99, 99.9]) == [70, 990, 999]


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [(64, 64, 0), ("1-4", 2.5, 1.118), ("200~50", 200, 50), ("exp:300", 300, 300), ("20.5~4.5", 20.5, 4.5)],
)
def test_lengths_have_their_mean_and_deviation(text, mean, deviation):
    distribution, random = parse_count_distribution("length", text, 10**6), Random(0)
    lengths = [distribution.sample_count(random) for _ in range(10_000)]
    assert (statistics.fmean(lengths), statistics.pstdev(lengths)) == pytest.approx((mean, deviation), rel=0.03)


def test_the_seed_decides_the_work_and_the_faults():
    def said(seed, level=8, number=0):
        return list(Workload(as_plan({"seed": seed, "prefix_tokens": 9, "turns": 2})).conversation(level, number)[1])

    assert said(1) == said(1)
    assert said(1) not in (said(2), said(1, level=4), said(1, number=1))
    assert said(1)[0].messages[0] == said(1, 4, 1)[0].messages[0]
    assert [[message["role"] for message in turn.messages] for turn in said(1)] == [["system", "user"], ["user"]]
    one, again, other = (list(schedule(["kill", "hang", "slow"], 2, 3, Random(seed))) for seed in (1, 1, 2))
    assert one == again != other
    assert [int(2 * moment) for moment, _ in one] == [0, 1, 2, 3, 4, 5]
    assert sorted(kind for _, kind in one[:3]) == ["hang", "kill", "slow"]


def test_a_seed_gives_what_it_gave_in_0_2_0():
    lengths = {"prompt_tokens": "2-4", "output_tokens": "20~6", "turns": "1-3", "prefix_tokens": 2}
    workload = Workload(as_plan({"seed": 7, "think_time": "exp:1", **lengths}))
    seed, (first, second) = workload.conversation(8, 0)
    assert seed == 97073402
    texts = [message["content"] for message in first.messages + second.messages]
    assert texts == ["this it", "other to people", "had those"]
    assert (first.options["max_tokens"], second.options["max_tokens"]) == (17, 15)
    assert (first.think_secs, second.think_secs) == pytest.approx((0.3417217, 1.4554085))
    times, kinds = zip(*schedule(["kill", "hang", "slow"], 1, 3, workload.random("faults", 8)), strict=True)
    assert kinds == ("kill", "hang", "slow") and times == pytest.approx((0.0538291, 1.5174506, 2.6617383))


def test_each_word_is_one_token(smollm):
    with ModelFile(smollm) as file:
        assert len(Tokenizer(file).encode(" " + " ".join(WORDS))) == len(WORDS)
