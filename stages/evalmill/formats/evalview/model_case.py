"""An EvalView case for a model, which has no adapter to be handed the case's context."""

from collections.abc import Collection

from msgspec.structs import replace

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases.messages import as_messages, is_messages, with_contexts, with_system, with_text
from evalmill.setup.cases.tool_definitions import tools_in
from evalmill.setup.cases.values import as_text

_SYSTEM = ("system_prompt", "system", "instructions")
_HISTORY = ("conversation_history", "history")
_TOOLS = ("tools", "mocks", "mock_response")


def for_model(task: Task, settings: Settings, ignored: Collection[str]) -> Task:
    """The task with its system prompt, its history and the prose of its context in its input."""
    context = {key: value for key, value in task.context.items() if value and key not in ignored}
    given = task.metadata | task.route.get("adapter_options", {}) | context
    has_tools = settings.tools or settings.mcp_servers
    task = replace(task, tools=() if "tools" in ignored else tools_in(given.get("tools")))
    for key in _TOOLS:
        if given.get(key) and key not in ignored and not (has_tools or (key == "tools" and task.tools)):
            raise UsageError(
                f"the case's `{key}` would not reach the model. Give it those tools with --tool or --mcp-servers. "
                f"If they have no bearing on the score, say so with --field metadata={','.join([*ignored, key])}."
            )
    if settings.template:
        return task
    task = with_contexts(task, (*_SYSTEM, *_HISTORY, *_TOOLS, *ignored))
    said = task.input
    for history in (context[key] for key in _HISTORY if key in context):
        said = (
            [*history, *as_messages(said)]
            if is_messages(history)
            else with_text(said, [as_text(history)], [])
        )
    system = next((given[key] for key in _SYSTEM if given.get(key) and key not in ignored), None)
    return replace(
        task, input=with_system(said, as_text(system)) if system and settings.system is None else said
    )
