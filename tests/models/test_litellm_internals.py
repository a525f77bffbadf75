"""Every undocumented name of litellm's that evalmill uses.

Raise litellm's pin only when these pass, and test_translation.py too.
"""

import inspect
import pkgutil

import pytest

from evalmill.cost import catalog
from evalmill.models.litellm_library import load_litellm

CHAT = "litellm.llms.anthropic.chat.transformation"
GEMINI = "litellm.llms.vertex_ai.gemini"
USED = {
    "models/litellm_transport.py": {
        "litellm.utils:is_internal_call.set": [],
        "litellm.utils:function_setup": ["original_function", "rules_obj", "start_time"],
        "litellm.utils:Rules": [],
        "litellm.litellm_core_utils.litellm_logging:Logging.response_cost_calculator": [],
        "litellm.litellm_core_utils.litellm_logging:Logging.pre_call": [],
    },
    "models/litellm_http.py": {
        "litellm.llms.custom_httpx.http_handler:AsyncHTTPHandler": ["transport", "follow_redirects"],
    },
    "models/translation.py": {
        "litellm.utils:ProviderConfigManager.get_provider_chat_config": ["model", "provider"],
        "litellm.utils:messages_without_foreign_thought_signatures": ["call_type", "custom_llm_provider"],
        "litellm.utils:validate_and_fix_openai_messages": ["messages", "model"],
        "litellm.utils:validate_chat_completion_tool_choice": ["tool_choice"],
        "litellm.utils:validate_and_fix_thinking_param": ["thinking"],
        "litellm.utils:get_optional_params": ["messages", "drop_params"],
        f"{CHAT}:AnthropicConfig.translate_developer_role_to_system_role": ["api_base", "model_info"],
    },
    "models/anthropic.py": {
        "litellm.main:get_secret_bool": [],
        "litellm.litellm_core_utils.url_utils:ensure_api_route": ["api_base", "route"],
        "litellm.llms.anthropic.common_utils:supports_per_turn_effort": ["litellm_params"],
        "litellm.anthropic_beta_headers_manager:update_request_with_filtered_beta": ["api_base"],
        "litellm.anthropic_beta_gated_fields:strip_beta_gated_request_body": ["supports_per_turn_effort"],
        f"{CHAT}:ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY": [],
        f"{CHAT}:JsonModeRequest": ["tools"],
        f"{CHAT}:JsonModeRequest.tool_schema": [],
        f"{CHAT}:AnthropicConfig.validate_environment": ["headers", "api_key", "api_base"],
        f"{CHAT}:AnthropicConfig.get_prefix_prompt": ["messages"],
        f"{CHAT}:AnthropicConfig.async_transform_request": ["optional_params", "litellm_params"],
        f"{CHAT}:AnthropicConfig.transform_parsed_response": [
            *("json_mode", "prefix_prompt", "speed", "tool_name_reverse_map", "response_format_schema"),
        ],
    },
    "models/gemini.py": {
        "litellm.main:get_api_key_from_env": [],
        "litellm.main:vertex_chat_completion._get_token_and_url": ["gemini_api_key", "stream", "api_base"],
        "litellm:VertexGeminiConfig.validate_environment": ["litellm_params", "api_key"],
        "litellm:VertexGeminiConfig.transform_google_generate_content_to_openai_model_response": [
            *("completion_response", "model_response", "model", "logging_obj", "raw_response"),
        ],
        f"{GEMINI}.transformation:async_transform_request_body": ["context_caching", "litellm_params"],
        f"{GEMINI}.long_decode:collect_hops_async": ["first", "request_body", "post"],
        f"{GEMINI}.long_decode:merge_hops": ["hops"],
    },
}


@pytest.mark.parametrize("user", USED)
def test_litellm_still_has_the_names_that_are_used(user):
    load_litellm()  # Imported any other way, litellm fetches its price file.
    for name, parameters in USED[user].items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            pytest.fail(f"litellm no longer has {name}. Change {user}, or lower litellm's pin.")
        missing = parameters and set(parameters) - set(inspect.signature(found).parameters)
        assert not missing, f"{name} no longer takes {missing}. Change {user}, or lower litellm's pin."


def test_the_table_that_is_read_without_litellm_is_the_one_that_litellm_loads():
    name = "claude-haiku-4-5"
    assert (
        catalog.lookup(name)["input_cost_per_token"]
        == load_litellm().model_cost[name]["input_cost_per_token"]
    )
