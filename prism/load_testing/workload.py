"""What the sessions say. A conversation follows from the seed and its number alone, so it can be played again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from prism.load_testing.distributions import parse_count_distribution, parse_distribution
from prism.load_testing.plan import MAX_SECONDS, MAX_TOKENS, MAX_TURNS, LoadPlan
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
class UserTurn:
    """What a simulated user sends in one turn of a conversation."""

    messages: list[Message]
    """The messages that the turn adds to the history."""
    options: CallOptions
    """The options of its call."""
    think_secs: float
    """How long the user waits before sending it."""


def _random_text(random: Random, tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


def _from_user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


class Workload:
    """The conversations that a plan describes. Making one raises `RejectedInput` for a bad option or prompt file.

    Changing the order in which it draws random numbers would change the messages that a seed gives.
    """

    def __init__(self, plan: LoadPlan) -> None:
        self._seed = plan.seed
        self._prompt_tokens = parse_count_distribution("prompt_tokens", plan.prompt_tokens, MAX_TOKENS)
        self._output_tokens = parse_count_distribution("output_tokens", plan.output_tokens, MAX_TOKENS)
        self._turn_count = parse_count_distribution("turns", plan.turns, MAX_TURNS)
        self._think_secs = parse_distribution("think_time", plan.think_time, 0.0, MAX_SECONDS)
        self._recorded = read_prompts(plan.prompts) if plan.prompts else []

        self._options = CallOptions()
        if plan.temperature is not None:
            self._options["temperature"] = plan.temperature
        if plan.ignore_eos == "on" or (plan.ignore_eos == "auto" and not self._recorded):
            self._options["ignore_eos"] = True

        self.prefix = _random_text(self.random("prefix"), plan.prefix_tokens) or None
        """The system prompt that conversations share, if there is one."""

    def random(self, *key: object) -> Random:
        """A generator of random numbers that depends only on the plan's seed and on `key`."""
        return Random(repr((self._seed, *key)))

    def greeting(self) -> UserTurn:
        """A short request that shows whether a target answers at all."""
        return UserTurn(self._with_prefix(_from_user("Hello.")), self._options | {"max_tokens": 2}, think_secs=0)

    def conversation(self, level_key: float, number: int) -> tuple[int, Iterator[UserTurn]]:
        """The sampling seed and the turns of a conversation.

        Each level has its own conversations, or a server would have them in its cache from the level before.
        """
        random = self.random(level_key, number)
        turn_count = self._turn_count.sample_count(random)
        seed = random.getrandbits(31)
        if self._recorded:
            return seed, self._turns(self._recorded[number % len(self._recorded)], random)
        return seed, self._turns(self._generated_messages(turn_count, random), random)

    def _generated_messages(self, turn_count: int, random: Random) -> Iterator[list[Message]]:
        for _ in range(turn_count):
            tokens = self._prompt_tokens.sample_count(random)
            yield _from_user(_random_text(random, tokens))

    def _turns(self, messages_by_turn: Iterable[list[Message]], random: Random) -> Iterator[UserTurn]:
        for index, messages in enumerate(messages_by_turn):
            if index == 0:
                messages = self._with_prefix(messages)
            options = self._options | {"max_tokens": self._output_tokens.sample_count(random)}
            yield UserTurn(messages, options, self._think_secs.sample(random))

    def _with_prefix(self, messages: list[Message]) -> list[Message]:
        return [message.as_dict() for message in with_system(self.prefix, as_messages(messages))]
