"""What the sessions say. A conversation follows from the seed and its name alone, so it can be played again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from prism.load_testing.plan import MAX_SECONDS, MAX_TOKENS, MAX_TURNS, Plan, distribution
from prism.load_testing.prompts import read_prompts
from prism.messages import Message, as_messages, with_system
from prism.options.calls import CallOptions

# Words so common that each is one token in the usual vocabularies. Every server then gets the same text.
WORDS = """
    the of and to in is that for it with as was on be at by this had not are but from or have an they which one you were
    all there would their we when who will more no if out so said what up its about into than them can only other new
    some could time these two may then do first any my now such like our over man me even most made after also did many
    before must through back years where much your way well down should because each just those people how too little
    state good very make world still own see men work long get here between both life being under never day same another
    know while last might us great old year off come since against go came right used take three house water light road
""".split()  # noqa: SIM905  (a list would take a line for each word)


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    options: CallOptions
    think_secs: float  # before it


def _text(random: Random, tokens: float) -> str:
    return " ".join(random.choices(WORDS, k=round(tokens)))


def _asking(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


class Work:
    def __init__(self, plan: Plan) -> None:
        self._seed = plan.seed
        self._prompt_tokens = distribution("prompt_tokens", plan.prompt_tokens, 1, MAX_TOKENS)
        self._output_tokens = distribution("output_tokens", plan.output_tokens, 1, MAX_TOKENS)
        self._turns = distribution("turns", plan.turns, 1, MAX_TURNS)
        self._think_secs = distribution("think_time", plan.think_time, 0.0, MAX_SECONDS)
        self._own = read_prompts(plan.prompts) if plan.prompts else []
        ignore_eos = not self._own if plan.ignore_eos == "auto" else plan.ignore_eos == "on"
        self._options = CallOptions(temperature=plan.temperature, ignore_eos=ignore_eos or None)
        self.prefix = _text(self.random("prefix"), plan.prefix_tokens) or None

    def random(self, *name: object) -> Random:
        return Random(repr((self._seed, *name)))

    def _opened(self, messages: list[Message]) -> list[Message]:
        """A conversation's first messages, after the shared prefix."""
        return [message.as_dict() for message in with_system(self.prefix, as_messages(messages))]

    def greeting(self) -> Turn:
        return Turn(self._opened(_asking("Hello.")), self._options | {"max_tokens": 2}, 0)

    def conversation(self, level: object, number: int) -> tuple[int, Iterator[Turn]]:
        """Its seed and its turns. Each level has its own, or a server's cache would know them from the level before."""
        random = self.random(level, number)
        made_up = (_asking(_text(random, self._prompt_tokens(random))) for _ in range(round(self._turns(random))))
        return random.getrandbits(31), self._said(self._own[number % len(self._own)] if self._own else made_up, random)

    def _said(self, turns: Iterable[list[Message]], random: Random) -> Iterator[Turn]:
        for index, messages in enumerate(turns):
            options = self._options | {"max_tokens": round(self._output_tokens(random))}
            yield Turn(messages if index else self._opened(messages), options, self._think_secs(random))
