"""Applies what providers.py and the price table say of a model's quirks."""

import asyncio
import re
from typing import Any

from evalmill._util.jsonio import encode
from evalmill.errors import Halted, Rejected, UsageError
from evalmill.models import retirement
from evalmill.models.faults import malformed_call
from evalmill.models.ollama import Ollama
from evalmill.models.providers import OLLAMA_FINGERPRINT
from evalmill.models.replies import FINISH, read_usage
from evalmill.models.tokens import CAPS
from evalmill.models.transport import Transport

_REFUSED = (
    r"unsupported|not (currently )?(supported|permitted|allowed|available)|n[o']t (support|take|accept)|unknown"
    r"|unrecognized|unexpected|unavailable|deprecated|invalid|must|should|too (large|high)|range|maximum|cannot"
)
_OF_THIS_PROMPT = r"prompt|input[ _`]+tokens|messages|got -"


class Quirks:
    """Applies one model's quirks before a run, to each request and to each reply."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._provider, self._row = transport, transport.provider, transport.row
        self.may_be_retired = False
        """True if a stored run has called it, and so may finish without calling it again."""
        self.refuses_schema = not self._provider.takes_schema
        """Whether it refuses a `json_schema`: known beforehand, or found out by a judge."""
        self.schema_trial: asyncio.Event | None = None
        """Set once a judge's first call with a schema has shown whether it is taken."""
        self._untried: list[tuple[str, Any]] = []
        """The run's parameters that no reply has yet shown to be taken."""
        self._ollama: Ollama | None = None

    def check(self, params: dict[str, Any]) -> None:
        """Raise UsageError if the model is retired, or would refuse one of the parameters of all calls."""
        name = self._transport.name
        if not self.may_be_retired:
            retirement.refuse_if_retired(self._transport)
        if self.refuses_schema and _has_schema(params):
            raise UsageError(f"{name} does not take a json_schema. Leave it out.")
        # Local servers borrow the names of older models, and take more than those did.
        if self._transport.at_home or self._row.get("supports_reasoning"):
            for refused in self._provider.refuses:
                if params.get(refused) is not None:
                    raise UsageError(f"{name} does not take {refused}={params[refused]}. Leave it out.")
        if self._provider.while_reasoning and self._row.get("supports_reasoning"):
            self._check_reasoning(params)
        self._untried += params.items()

    def _check_reasoning(self, params: dict[str, Any]) -> None:
        name, row = self._transport.name, self._row
        given = params.get("reasoning_effort") or params.get("reasoning")
        effort = given.get("effort") if isinstance(given, dict) else given
        if row.get(f"supports_{effort}_reasoning_effort") is False and effort:
            raise UsageError(f"{name} does not take reasoning_effort={effort}. Leave it out.")
        if (effort or row.get("default_reasoning_effort")) == "none":
            return
        for fixed, allowed in self._provider.while_reasoning:
            if params.get(fixed) not in (None, allowed):
                plain = f"'{{model: {self._transport.model}, params: {{reasoning_effort: none}}}}'"
                other = f", or name the model as {plain}" if row.get("supports_none_reasoning_effort") else ""
                raise UsageError(
                    f"{name} does not take {fixed}={params[fixed]} while it reasons. Leave it out{other}."
                )

    def adapted(self, request: dict[str, Any]) -> dict[str, Any]:
        """The request, with the model's own limit as its cap where the provider would set a lower one."""
        if (default := self._provider.default_cap) is None or any(map(request.get, CAPS)):
            return request
        # Some models count the cap against their context. Few texts have under two bytes a token.
        room = self._row.get("max_input_tokens", 0) - len(encode(request)) // 2
        most = self._row.get("max_output_tokens", 0)
        cap = most if 2 * most < self._row.get("max_input_tokens", 0) else min(most, room)
        return request | {"max_tokens": cap} if cap > default else request

    def reviewed(self, request: dict[str, Any], completion: Any) -> Any:
        """The completion. Raises the fault that it stands for, if it is no answer to judge."""
        try:
            choice = completion["choices"][0]
            reason = choice.get("native_finish_reason") or choice["finish_reason"]
        except (LookupError, TypeError, AttributeError):
            return completion
        if self._untried:
            self._untried = [(name, value) for name, value in self._untried if request.get(name) != value]
        if reason != "stop":
            self._review_ending(request, completion, f"{reason} {choice.get('finish_reason')}")
        return completion

    def _review_ending(self, request: dict[str, Any], completion: Any, reasons: str) -> None:
        if malformed := malformed_call(reasons, ()):
            raise malformed
        default = self._provider.default_cap
        is_cut = default and any(FINISH.get(reason) == "length" for reason in reasons.lower().split())
        if not is_cut or any(map(self.adapted(request).get, CAPS)):
            return
        if read_usage(completion).output_tokens == default != self._row.get("max_output_tokens"):
            raise Rejected(
                "default_cap",
                f"The provider cut the reply at its default of {default:,} tokens, and the model's own limit "
                f"is not known. Give that limit, as in --max-tokens {4 * (default or 0)}.",
            )

    def may_be_cut(self, completion: Any) -> bool:
        """Whether the completion is from a server that shortens a prompt without saying so."""
        return self._provider.cuts_prompts or (
            type(completion) is dict and completion.get("system_fingerprint") == OLLAMA_FINGERPRINT
        )

    async def refuse_cut_prompt(self, request: dict[str, Any], completion: Any) -> None:
        """Raise Rejected if the model was not shown the whole prompt."""
        self._ollama = self._ollama or Ollama(self._transport)
        await self._ollama.refuse_cut_prompt(request, read_usage(completion).input_tokens)

    def halt_if_general(self, request: dict[str, Any], refusal: Rejected) -> None:
        """Raise Halted if the refusal is of a parameter that every call has, and that none has got through with."""
        said = refusal.message if refusal.kind == "bad_request" else ""
        for name, value in self._untried:
            if request.get(name) == value and _is_refused(name, said):
                raise Halted("bad_parameter", f"Leave {name} out, or give it another value. {said}")


def _has_schema(params: dict[str, Any]) -> bool:
    wanted = params.get("response_format")
    return isinstance(wanted, dict) and wanted.get("type") == "json_schema"


def _is_refused(name: str, said: str) -> bool:
    """Whether an error names the parameter, in any provider's spelling, beside a word of refusal."""
    if name in CAPS and re.search(_OF_THIS_PROMPT, said, re.I):
        return False
    spelt = "max_?(completion|output)?_?tokens" if name in CAPS else re.escape(name).replace("_", "_?")
    return bool(re.search(rf"({_REFUSED}).{{0,80}}\b{spelt}\b|\b{spelt}\b.{{0,80}}({_REFUSED})", said, re.I))
