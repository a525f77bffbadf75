"""What each provider refuses, as data. A strict stand-in applies the first rule that a request breaks."""

import time
from collections.abc import Callable
from typing import NamedTuple

from evalmill.standin import inspection as has
from evalmill.standin.inspection import Call


class Refusal(NamedTuple):
    """An error. Its texts may name `{model}`, `{tokens}` and `{found}`, which is what the rule's test returned."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    type: str | None = None


class Rule(NamedTuple):
    """A test of a request, and the error for one that it is true of."""

    is_broken: Callable[[Call], object]
    refusal: Refusal
    routes: str = "chat responses embeddings messages gemini"


def _rule(
    routes: str,
    test: Callable[[Call], object],
    message: str,
    code: str | None = None,
    param: str | None = None,
    status: int = 400,
) -> Rule:
    return Rule(test, Refusal(status, message, code, param), routes)


def _is_retired(call: Call) -> bool:
    return bool(call.row.get("deprecation_date", "9999") <= time.strftime("%Y-%m-%d", time.gmtime()))


def is_not_served(call: Call) -> bool:
    return not call.row or _is_retired(call)


_OPENAI_SHARED = """model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_options
prompt_cache_retention safety_identifier service_tier store stream stream_options temperature tool_choice tools
top_logprobs top_p user"""
_CHAT = f"""{_OPENAI_SHARED} messages audio frequency_penalty function_call functions logit_bias logprobs
max_completion_tokens max_tokens modalities n prediction presence_penalty reasoning_effort response_format seed stop
verbosity web_search_options"""
_RESPONSES = f"""{_OPENAI_SHARED} access_programs background background_options context_management conversation image
include input instructions max_output_tokens max_tool_calls previous_response_id prompt reasoning storage_routing text
truncation"""
_EMBEDDINGS = "model input dimensions encoding_format user"
_MESSAGES = """model messages max_tokens cache_control container context_management diagnostics inference_geo
mcp_servers metadata output_config output_format service_tier speed stop_sequences stream system temperature thinking
tool_choice tools top_k top_p"""
_GEMINI = """model contents systemInstruction generationConfig tools toolConfig safetySettings cachedContent
serviceTier store"""
_GROQ_MESSAGE = "role content name tool_calls tool_call_id function_call reasoning"
_UNKNOWN = "Unknown parameter: '{found}'."
_UNSUPPORTED = "Unsupported parameter: '{found}' is not supported with this model."
_TOOL_ORDER = (
    _rule(
        "chat",
        has.stray_result,
        "Invalid parameter: messages with role 'tool' must be a response to a preceeding message with 'tool_calls'.",
        param="messages",
    ),
    _rule(
        "chat",
        has.unanswered_call,
        "An assistant message with 'tool_calls' must be followed by tool messages. These "
        "tool_call_ids did not have response messages: {found}",
        param="messages",
    ),
)
_TOO_LONG = _rule(
    "chat responses embeddings",
    has.too_long,
    "This model's maximum context length is {found} tokens. Please reduce the length of the messages.",
    "context_length_exceeded",
    "messages",
)
_NO_MODEL = "The model `{model}` does not exist or you do not have access to it."

OPENAI = (
    Rule(lambda call: not call.row, Refusal(404, _NO_MODEL, "model_not_found")),
    Rule(_is_retired, Refusal(404, "The model `{model}` has been deprecated.", "model_not_found")),
    _rule(
        "chat",
        lambda call: call.row["mode"] == "responses",
        "This model is only supported in v1/responses and not in v1/chat/completions.",
        param="model",
        status=404,
    ),
    _rule(
        "chat responses",
        lambda call: call.row["mode"] not in ("chat", "responses"),
        "This is not a chat model.",
        param="model",
        status=404,
    ),
    _rule(
        "embeddings",
        lambda call: call.row["mode"] != "embedding",
        "You are not allowed to generate embeddings from this model",
        status=403,
    ),
    _rule("chat", has.field_outside(_CHAT), _UNKNOWN, "unknown_parameter", "{found}"),
    _rule("responses", has.field_outside(_RESPONSES), _UNKNOWN, "unknown_parameter", "{found}"),
    _rule("embeddings", has.field_outside(_EMBEDDINGS), _UNKNOWN, "unknown_parameter", "{found}"),
    _rule("responses", has.chat_form_in_responses, _UNKNOWN, "unknown_parameter", "{found}"),
    _rule(
        "responses",
        has.wrong_part_type,
        "Invalid value: '{found}'. Supported values are 'input_text' and the like, and 'output_text' for an assistant.",
        "invalid_value",
        "input",
    ),
    _rule(
        "embeddings",
        lambda call: len(call.messages) > 2048 or not all(each["content"] for each in call.messages),
        "'$.input' is invalid.",
    ),
    _rule(
        "chat",
        lambda call: call.sent.get("stream_options") and not call.sent.get("stream"),
        "The 'stream_options' parameter is only allowed when 'stream' is enabled.",
        param="stream_options",
    ),
    _rule(
        "chat",
        lambda call: call.row.get("supports_reasoning") and call.given("max_tokens"),
        f"{_UNSUPPORTED} Use 'max_completion_tokens' instead.",
        "unsupported_parameter",
        "{found}",
    ),
    _rule(
        "chat responses",
        lambda call: (
            not call.row.get("supports_reasoning")
            and call.effort
            and ("reasoning_effort" if call.route == "chat" else "reasoning.effort")
        ),
        _UNSUPPORTED,
        "unsupported_parameter",
        "{found}",
    ),
    _rule(
        "chat responses",
        has.unsupported_effort,
        "Unsupported value: 'reasoning_effort' does not support '{found}' with this model.",
        "unsupported_value",
        "reasoning_effort",
    ),
    _rule(
        "chat",
        has.tools_while_reasoning,
        "Function tools with reasoning_effort are not supported for {model} in "
        "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        param="reasoning_effort",
    ),
    _rule(
        "chat",
        lambda call: (
            call.reasons and call.sent.get("temperature") not in (None, 1) and str(call.sent["temperature"])
        ),
        "Unsupported value: 'temperature' does not support {found} with this model. Only the "
        "default (1) value is supported.",
        "unsupported_value",
        "temperature",
    ),
    _rule(
        "chat responses",
        lambda call: call.reasons and call.given("temperature top_p", but=1),
        _UNSUPPORTED,
        "unsupported_parameter",
        "{found}",
    ),
    _rule(
        "chat responses",
        lambda call: (
            call.reasons
            and call.given("logprobs top_logprobs stop presence_penalty frequency_penalty logit_bias", but=0)
        ),
        _UNSUPPORTED,
        "unsupported_parameter",
        "{found}",
    ),
    _rule(
        "chat",
        lambda call: call.sent.get("top_logprobs") and not call.sent.get("logprobs"),
        "'top_logprobs' requires 'logprobs' to be true.",
        param="top_logprobs",
    ),
    _rule("chat responses", has.breakpoints_unsupported, _UNSUPPORTED, "unsupported_parameter", "{found}"),
    _rule(
        "responses",
        lambda call: 0 < call.cap < 16,
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.",
        "integer_below_min_value",
        "max_output_tokens",
    ),
    _rule(
        "chat",
        has.cap_too_high,
        "max_tokens is too large. This model supports at most {found} completion tokens.",
        "invalid_value",
        "max_tokens",
    ),
    _rule(
        "chat responses",
        has.loose_strict_schema,
        "Invalid schema: 'additionalProperties' is required to be supplied and to be false, and "
        "'required' must include every key in properties.",
        "invalid_json_schema",
        "response_format",
    ),
    *_TOOL_ORDER,
    _rule(
        "responses",
        has.stray_result,
        "No tool call found for function call output with call_id {found}.",
        param="input",
    ),
    _rule("responses", has.unanswered_call, "No tool output found for function call {found}.", param="input"),
    _rule(
        "responses",
        has.item_without_its_reasoning,
        "Item '{found}' of type 'function_call' was provided without its required 'reasoning' item.",
        param="input",
    ),
    _rule(
        "responses",
        has.reasoning_without_its_item,
        "Item '{found}' of type 'reasoning' was provided without its required following item.",
        param="input",
    ),
    _rule(
        "responses",
        has.unstored_reasoning,
        "Item with id '{found}' not found. Items are not persisted when `store` is set to false.",
        param="input",
        status=404,
    ),
    _rule(
        "responses",
        has.altered_reasoning,
        "The encrypted content for item {found} could not be verified.",
        "invalid_encrypted_content",
    ),
    _TOO_LONG,
)

ANTHROPIC = (
    _rule("messages", lambda call: not call.version, "anthropic-version: header is required"),
    _rule("messages", is_not_served, "model: {model}", status=404),
    _rule("messages", lambda call: call.sent.get("max_tokens") is None, "max_tokens: Field required"),
    _rule("messages", has.field_outside(_MESSAGES), "{found}: Extra inputs are not permitted"),
    _rule(
        "messages",
        has.message_field_outside("role content"),
        "messages.{found}: Extra inputs are not permitted",
    ),
    _rule("messages", has.unexpected_role, 'messages: Unexpected role "{found}".'),
    _rule(
        "messages",
        has.cap_too_high,
        "max_tokens: above {found}, which is the maximum allowed number of output tokens for {model}",
    ),
    _rule(
        "messages",
        lambda call: call.version >= "2026-10-21" and call.given("temperature top_p top_k"),
        "{found}: Extra inputs are not permitted",
    ),
    _rule(
        "messages",
        lambda call: (
            call.row.get("supports_sampling_params") is False and call.given("temperature top_p top_k", but=1)
        ),
        "`{found}` is deprecated for this model.",
    ),
    _rule(
        "messages",
        lambda call: call.reasons and call.given("temperature", but=1),
        "`temperature` may only be set to 1 when thinking is enabled.",
    ),
    _rule(
        "messages",
        lambda call: call.given("temperature") and call.given("top_p"),
        "`temperature` and `top_p` cannot both be specified for this model.",
    ),
    _rule("messages", has.unsupported_thinking, '"thinking.type.{found}" is not supported for this model.'),
    _rule(
        "messages",
        lambda call: call.thinking.get("budget_tokens", 1024) < 1024,
        "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024",
    ),
    _rule(
        "messages",
        lambda call: call.thinking.get("budget_tokens", -1) >= call.cap,
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
    ),
    _rule(
        "messages",
        has.unsupported_forced_tool,
        'tool_choice: type "{found}" is not supported for this model, or while thinking is enabled.',
    ),
    _rule(
        "messages",
        lambda call: (
            call.row.get("supports_assistant_prefill") is False and call.messages[-1]["role"] == "assistant"
        ),
        "This model does not support assistant message prefill.",
    ),
    _rule(
        "messages",
        lambda call: any(block.kind == "text" and not block.text.strip() for block in call.blocks),
        "messages: text content blocks must be non-empty",
    ),
    _rule(
        "messages",
        has.too_many_marks,
        "A maximum of 4 blocks with cache_control may be provided. Found {found}.",
    ),
    _rule(
        "messages",
        has.long_mark_after_short,
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.",
    ),
    _rule(
        "messages",
        lambda call: any(block.mark and "thinking" in block.kind for block in call.blocks),
        "thinking.cache_control: Extra inputs are not permitted",
    ),
    _rule("messages", has.stray_result, "unexpected `tool_use_id` found in `tool_result` blocks: {found}."),
    _rule(
        "messages",
        has.unanswered_call,
        "`tool_use` ids were found without `tool_result` blocks immediately after: {found}.",
    ),
    _rule("messages", has.altered_thinking, "messages.{found}: Invalid `signature` in `thinking` block"),
    _rule(
        "messages",
        lambda call: call.thinking.get("type") == "enabled" and has.dropped_reasoning(call),
        "Expected `thinking` or `redacted_thinking`. A final `assistant` message must start with a thinking block.",
    ),
    _rule("messages", has.too_long, "prompt is too long: {tokens} tokens > {found} maximum"),
)

GEMINI = (
    _rule(
        "gemini",
        is_not_served,
        "models/{model} is not found for API version v1beta, or is not supported for generateContent.",
        status=404,
    ),
    _rule(
        "gemini",
        has.field_outside(_GEMINI, any_case=True),
        'Invalid JSON payload received. Unknown name "{found}": Cannot find field.',
    ),
    _rule(
        "gemini",
        lambda call: call.body.get("logprobs") and not call.row.get("supports_logprobs"),
        "Logprobs is not enabled for models/{model}",
    ),
    _rule(
        "gemini",
        has.unequal_function_responses,
        "The number of function response parts must equal the number of function call parts of the function call turn.",
    ),
    _rule(
        "gemini",
        lambda call: not call.model.startswith("gemini-2") and has.dropped_reasoning(call),
        "Function call is missing a thought_signature in functionCall parts.",
    ),
    _rule("gemini", has.altered_thought_signature, "Corrupted thought signature."),
    _rule(
        "gemini",
        has.too_long,
        "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({found}).",
    ),
)

VLLM = (
    _rule(
        "chat",
        lambda call: call.sent.get("stream_options") and not call.sent.get("stream"),
        "Stream options can only be defined when `stream=True`.",
    ),
    _rule(
        "chat embeddings",
        lambda call: call.tokens + call.cap > call.context and call.context,
        "This model's maximum context length is {found} tokens. However, your request has {tokens} input tokens.",
    ),
)

OPENROUTER = (
    _rule("chat responses embeddings", lambda call: "/" not in call.model, "{model} is not a valid model ID"),
    _TOO_LONG,
)

DEEPSEEK = (
    _rule("chat", is_not_served, "Model Not Exist"),
    _rule("chat", has.json_schema, "This response_format type is unavailable now"),
    _rule(
        "chat",
        has.json_mode_without_the_word,
        "Prompt must contain the word 'json' to use 'response_format' of type 'json_object'.",
    ),
    _rule(
        "chat",
        has.dropped_reasoning,
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
    ),
    *_TOOL_ORDER,
    _TOO_LONG,
)

GROQ = (
    _rule("chat", is_not_served, _NO_MODEL, "model_not_found", status=404),
    _rule("chat", has.message_field_outside(_GROQ_MESSAGE), "'messages.{found}': property is unsupported"),
    _rule(
        "chat",
        lambda call: call.given("logprobs top_logprobs logit_bias", but=0),
        "`{found}` is not supported with this model",
        param="{found}",
    ),
    _rule(
        "chat",
        lambda call: has.json_schema(call) and not call.row.get("supports_response_schema"),
        "This model does not support response format `json_schema`.",
        param="response_format",
    ),
    _TOO_LONG,
)
