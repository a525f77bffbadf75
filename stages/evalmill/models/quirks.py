"""What a provider or a model does otherwise than OpenAI's chat form leads one to expect."""

from typing import Any

from evalmill.errors import Rejected, UsageError
from evalmill.models.transport import Transport

_NOT_AT_OPENAI = dict.fromkeys(("top_k", "min_p", "repetition_penalty"))
_WHEN_REASONING = {"temperature": 1, "top_p": 1}


class Quirks:
    """Applies one model's quirks before a run, to each request and to each reply."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def check(self, params: dict[str, Any]) -> None:
        """Raise UsageError for a parameter that the model would refuse."""
        transport, row = self._transport, self._transport.row
        if not (transport.prefix == "openai" and transport.at_home):
            return
        may_skip = row.get("supports_none_reasoning_effort")
        skips_reasoning = may_skip and params.get("reasoning_effort", "none") == "none"
        fixed = _WHEN_REASONING if row.get("supports_reasoning") and not skips_reasoning else {}
        for name, allowed in (_NOT_AT_OPENAI | fixed).items():
            if params.get(name) not in (None, allowed):
                raise UsageError(f"{transport.name} does not take {name}={params[name]}. Leave it out.")

    def adapted(self, request: dict[str, Any]) -> dict[str, Any]:
        """The request as this model needs it."""
        return request

    def reviewed(self, request: dict[str, Any], completion: Any) -> Any:
        """The completion as it should be read. Raises the fault that it stands for, if it is no fair answer."""
        return completion

    def may_be_cut(self, completion: Any) -> bool:
        """Whether the completion is from a server that shortens a prompt without saying so."""
        return False

    async def refuse_cut_prompt(self, request: dict[str, Any], completion: Any) -> None:
        """Raise Rejected if the model was not shown the whole prompt."""

    def halt_if_general(self, request: dict[str, Any], refusal: Rejected) -> None:
        """Raise Halted if the refusal is of a parameter that every call has."""
