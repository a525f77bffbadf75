"""What a chat request takes of each quota, reckoned without a tokenizer."""

from functools import cached_property
from typing import Any

from evalmill.models.headers import INPUT_TOKENS, OUTPUT_TOKENS, REQUESTS, TOKENS, TOTAL_TOKENS
from evalmill.models.rate_limited import ChannelCall
from evalmill.records import Role, Usage, text_of

CAPS = ("max_tokens", "max_completion_tokens")
CEILING = "--tpm"
_USUAL_REPLY = 256
_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


class TokenEstimator:
    """Running averages of the tokens that one role's calls to one model use."""

    def __init__(self) -> None:
        self.per_guess = 1.0
        """Input tokens billed for each one guessed."""
        self.uncached_share = 1.0
        """The share of input tokens that were not read from the provider's cache."""
        self.output = float(_USUAL_REPLY)
        self.replies = 0
        self._billed = self._guessed = 0.0

    def learn(self, guess: float, usage: Usage) -> None:
        if usage.input_tokens is None or usage.output_tokens is None:
            return
        self.replies += 1
        self._billed = 0.95 * self._billed + usage.input_tokens
        self._guessed = 0.95 * self._guessed + guess
        self.per_guess = self._billed / self._guessed
        share = 1 - (usage.cached_tokens or 0) / max(1, usage.input_tokens)
        self.uncached_share += (share - self.uncached_share) / min(self.replies, 4)
        self.output += (usage.output_tokens - self.output) / min(self.replies, 20)


class Chat(ChannelCall):
    """A chat request, with estimates of what it takes of each quota."""

    usage: Usage | None = None

    def __init__(self, payload: dict[str, Any], body: bytes, role: Role, estimator: TokenEstimator) -> None:
        self.payload = payload
        self.body = body
        self.estimator = estimator
        self.cap: int | None = payload.get("max_tokens") or payload.get("max_completion_tokens")
        super().__init__(role, len(payload["messages"]) > 2)

    @cached_property
    def guess(self) -> float:
        """Input tokens, guessed from the length of the text."""
        messages = self.payload["messages"]
        characters = sum(
            len(text_of(message)) + len(str(message.get("tool_calls", ""))) for message in messages
        )
        characters += len(str(self.payload.get("tools", "")))
        return characters / _CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE * max(1, len(messages))

    @property
    def tokens_in(self) -> float:
        return self.guess * self.estimator.per_guess

    @property
    def tokens_out(self) -> float:
        return self.cap or self.estimator.output

    def amount(self, quota: str) -> float:
        if quota == REQUESTS:
            return 1
        if quota == TOKENS:  # OpenAI charges the greater of the two, and gives nothing back
            return max(self.tokens_in, self.cap or 0)
        # Anthropic counts only the tokens that it writes, and those that it reads anew.
        if quota == OUTPUT_TOKENS:
            return max(1, min(self.tokens_out, self.estimator.output))
        if quota in (INPUT_TOKENS, TOTAL_TOKENS):  # what output adds to a total is learnt
            return max(1, self.tokens_in * self.estimator.uncached_share)
        return self.tokens_in + self.tokens_out

    def used(self, quota: str) -> float | None:
        usage = self.usage
        if usage is None or usage.input_tokens is None or usage.output_tokens is None:
            return None
        if quota == CEILING:
            return usage.input_tokens + usage.output_tokens
        return usage.output_tokens if quota == OUTPUT_TOKENS else None
