"""Anthropic's Messages API: litellm's translation of it, and its stream."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from evalmill._util.jsonio import encode
from evalmill.models.assembler import Assembler
from evalmill.models.decoding import decoded
from evalmill.models.http import Received
from evalmill.models.litellm_library import as_completion, is_cut_short
from evalmill.models.translation import Translated, Translation


class AnthropicTranslation(Translation):
    """For live calls and for batches."""

    provider = "anthropic"

    def __init__(self, model: str, key: str, url: str) -> None:
        super().__init__(model)
        import httpx
        from litellm.litellm_core_utils.url_utils import ensure_api_route
        from litellm.llms.anthropic.common_utils import supports_per_turn_effort

        is_whole = self._litellm.main.get_secret_bool("LITELLM_ANTHROPIC_DISABLE_URL_SUFFIX")
        self.url = url if is_whole else ensure_api_route(url, "v1/messages")
        self._key = key or "none"  # Without a key, litellm would look in the environment.
        self._takes_turn_effort = supports_per_turn_effort(model, self.provider, {})
        # litellm overwrites all that is read of the second, so one serves for every reply.
        self._blanks = httpx.Response(200), self._litellm.ModelResponse()

    def headers(self, messages: list[Any], params: dict[str, Any]) -> dict[str, str]:
        headers: dict[str, str] = self._config.validate_environment(
            {}, self._model, messages, params, {}, self._key, self.url
        )
        return headers

    async def _translate(self, messages: list[Any], params: dict[str, Any]) -> Translated:
        from litellm.anthropic_beta_gated_fields import strip_beta_gated_request_body
        from litellm.anthropic_beta_headers_manager import update_request_with_filtered_beta
        from litellm.llms.anthropic.chat.transformation import ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY

        json_mode = params.pop("json_mode", False)
        headers, notes = self.headers(messages, params), {"api_base": self.url}
        hints = {
            "json_tools": json_mode and params.get("tools"),
            "prefix_prompt": self._config.get_prefix_prompt(messages),
            "speed": params.get("speed"),
        }
        data = await self._config.async_transform_request(self._model, messages, params, notes, headers)
        hints["tool_name_reverse_map"] = notes.get(ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY)
        headers, data = update_request_with_filtered_beta(headers, data, self.provider, api_base=self.url)
        data = strip_beta_gated_request_body(
            data,
            headers,
            drop_params=False,
            model=self._model,
            provider=self.provider,
            supports_per_turn_effort=self._takes_turn_effort,
        )
        return Translated(encode(dict(data)), headers, {name: hint for name, hint in hints.items() if hint})

    def completion(self, received: Received, hints: dict[str, Any]) -> Any:
        if tools := hints.get("json_tools"):
            from litellm.llms.anthropic.chat.transformation import JsonModeRequest

            schema = JsonModeRequest(tools=tools).tool_schema()
            hints = hints | {"json_mode": True, "response_format_schema": schema}
            del hints["json_tools"]
        # A copy, since litellm overwrites the stop reason of a structured reply. Some gateways leave out the usage.
        message = {**received.data, "usage": received.data.get("usage") or {}}
        response = self._config.transform_parsed_response(message, *self._blanks, **hints)
        return as_completion(response, received.data)


class AnthropicAssembler(Assembler):
    """Joins the events of Anthropic's stream into a message."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__(secrets)
        self._message: dict[str, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._open: set[int] = set()
        self._has_ending = False

    def add(self, event: Any) -> None:
        match event["type"]:
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "content_block_start":
                if event["index"] in self._blocks:
                    raise ValueError
                self._blocks[event["index"]] = event["content_block"]
                self._open.add(event["index"])
                self.wrote()
                self.is_writing = False
            case "content_block_stop":
                self._open.remove(event["index"])
                self.is_writing = False
            case "message_start":
                if self._blocks:  # A gateway has begun again, and the pieces are of two replies.
                    raise ValueError
                self._message = event["message"]
            case "message_delta":
                # Its counts are totals, and those that it leaves out still hold.
                counts = {
                    name: count for name, count in (event.get("usage") or {}).items() if count is not None
                }
                self._message |= event["delta"] | {"usage": (self._message.get("usage") or {}) | counts}
                self._has_ending, self.has_usage = True, "output_tokens" in counts
            case "message_stop":
                self.is_over = True

    def _add_delta(self, index: int, delta: dict[str, Any]) -> None:
        block, kind = self._blocks[index], delta.pop("type")
        # Thinking may be hidden, and a tool's input is held back until each value is whole.
        self.is_writing = kind == "text_delta"
        if kind == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif kind == "signature_delta":
            block["signature"] = delta["signature"]
        else:
            for field, piece in delta.items():
                if isinstance(piece, str):
                    self._pieces[index, field].append(piece)

    def whole(self) -> Any:
        message = self._message
        if not (self._has_ending and message.get("stop_reason") and "model" in message):
            return None
        is_cut = is_cut_short(message["stop_reason"])
        if self._open and not is_cut:
            return None
        for (index, field), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif isinstance(arguments := decoded(text), dict):
                block["input"] = arguments
            elif text and not is_cut:
                raise ValueError
        message["content"] = [*(message.get("content") or ()), *self._blocks.values()]
        # The first event's count of output is no total.
        return message if self.has_usage else message | {"usage": {}}
