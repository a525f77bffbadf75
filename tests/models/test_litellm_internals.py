"""Every undocumented name of litellm's that evalmill uses. Raise litellm's pin only when these pass."""

import inspect
import pkgutil

import pytest

from evalmill.cost import catalog
from evalmill.models.litellm_transport import load_litellm

CHAT = "litellm.llms.anthropic.chat.transformation"
USED = {
    "models/litellm_transport.py": {
        "litellm.utils:is_internal_call.set": [],
        "litellm.utils:function_setup": ["original_function", "rules_obj", "start_time"],
        "litellm.utils:Rules": [],
        "litellm.litellm_core_utils.litellm_logging:Logging.response_cost_calculator": [],
    },
    "models/litellm_http.py": {
        "litellm.llms.custom_httpx.http_handler:AsyncHTTPHandler": ["transport", "follow_redirects"],
    },
    "batch/anthropic.py": {
        "litellm.utils:validate_and_fix_openai_messages": ["messages"],
        "litellm.anthropic_beta_headers_manager:update_request_with_filtered_beta": ["api_base"],
        f"{CHAT}:ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY": [],
        f"{CHAT}:JsonModeRequest": ["tools"],
        f"{CHAT}:JsonModeRequest.tool_schema": [],
        f"{CHAT}:AnthropicConfig.validate_environment": ["headers", "api_key", "api_base"],
        f"{CHAT}:AnthropicConfig.get_prefix_prompt": ["messages"],
        f"{CHAT}:AnthropicConfig.async_transform_request": ["optional_params", "litellm_params"],
        f"{CHAT}:AnthropicConfig.transform_parsed_response": [
            *("json_mode", "prefix_prompt", "tool_name_reverse_map", "response_format_schema"),
        ],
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
