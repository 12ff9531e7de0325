"""The texts that a grammar allows, a byte at a time and with no model."""

import llguidance
import numpy as np

from prism.schemas import schema_text
from prism.text.grammars import Rules
from prism.text.json_schema.normalise import normalised
from prism.text.json_schema.validation import exactly_decoded, first_problem, validator_for

BYTES = llguidance.LLTokenizer("byte")
# A random walk ends its strings, lists and numbers soon only if it is made to like these.
_WEIGHTS = np.ones(BYTES.vocab_size)
_WEIGHTS[128:256] = 0.02
_WEIGHTS[list(b"]},")] = 4
_WEIGHTS[[ord('"'), BYTES.eos_token]] = 15
_WEIGHTS[list(b" \n\t")] = 0.2


class Language:
    def __init__(self, grammar):
        self._matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def __contains__(self, text):
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()

    def sample(self, random, most=2000):
        """A random sentence, or None if it grew too long."""
        matcher, text = self._matcher.deep_copy(), bytearray()
        while len(text) < most:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (text, matcher.get_error())
            weights = (_WEIGHTS * mask[: len(_WEIGHTS)]).cumsum()
            token = int(weights.searchsorted(random.random() * weights[-1], "right"))
            if token == BYTES.eos_token:
                return text.decode()
            matcher.consume_token(token)
            text.append(token)
        return None


class SchemaLanguage(Language):
    def __init__(self, schema):
        normal = normalised(exactly_decoded(schema_text(schema)))
        self._validator = validator_for(normal)
        rules = Rules({})
        super().__init__(rules.grammar(rules.json(normal)))

    def problem(self, text):
        """What the final check says."""
        return first_problem(self._validator, text)
