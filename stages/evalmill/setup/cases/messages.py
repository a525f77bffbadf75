"""Inputs that are more than text: message lists, content parts and scripted turns."""

from pathlib import Path
from typing import Any

from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError, did_you_mean
from evalmill.records import Message, Turn
from evalmill.setup.cases.images import image_part
from evalmill.setup.cases.values import as_list, as_text, not_text, parsed_cell

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function")}
_ROLES |= {"human": "user", "ai": "assistant"}


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def input_of(value: Any, folder: Path) -> str | list[Message]:
    """Return a field's value as text or as a checked list of messages. Image paths start from `folder`."""
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise UsageError("the input is empty. Fill it in, or remove the case.")
    if isinstance(value, dict):
        if not ("role" in value and "content" in value):
            raise UsageError(f"{not_text(value, 'input')} Or build the input with --template.")
        value = [value]
    if not isinstance(value, list):
        return as_text(value)
    if all(isinstance(item, str) for item in value):
        raise UsageError("the input is a list of texts. For a conversation, name the field `turns`.")
    if all(
        isinstance(item, dict) and item.keys() & {"type", "role", "content"} == {"type"} for item in value
    ):
        value = [{"role": "user", "content": value}]
    return [_message(item, number, folder) for number, item in enumerate(value, 1)]


def _message(item: Any, number: int, folder: Path) -> Message:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise UsageError(f'message {number} has no role. Write it as {{"role": "user", "content": "..."}}.')
    role = _ROLES.get(item["role"].strip().lower())
    if role is None:
        raise UsageError(
            f"message {number} has the role {item['role']!r}. {did_you_mean(item['role'], _ROLES)}"
        )
    content = item.get("content")
    if content is None and not (item.get("tool_calls") or item.get("function_call")):
        raise UsageError(f"message {number} has no content.")
    if isinstance(content, list) or (isinstance(content, dict) and "type" in content):
        content = [_part(part, number, folder) for part in as_list(content)]
    elif isinstance(content, dict):
        raise UsageError(f"the content of message {number} is an object. Make it text or a list of parts.")
    elif content is not None:
        content = as_text(content)
    others = {key: unspelt(value) for key, value in item.items() if key != "content" and value is not None}
    return others | {"role": role, "content": content}


def _part(part: Any, number: int, folder: Path) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": str(part)}
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise UsageError(f'a part of message {number} has no type, such as "text" or "image_url".')
    if part["type"] in ("image_url", "image", "input_image"):
        return image_part(part["image_url"] if isinstance(part.get("image_url"), dict) else part, folder)
    # Arrow gives every part the keys of all the others, as nulls.
    kept = {key: unspelt(value) for key, value in part.items() if value is not None}
    if part["type"] not in ("text", "input_text"):
        return kept
    if part.get("text") is None:
        raise UsageError(f"a text part of message {number} has no `text`.")
    return kept | {"type": "text", "text": as_text(part["text"])}


def with_images(given: str | list[Message], images: Any, folder: Path) -> list[Message]:
    """The input with the images added to its last user message."""
    messages: list[Message] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    last = next((message for message in reversed(messages) if message["role"] == "user"), None)
    if last is None:
        raise UsageError("the input has no user message to which the image could belong.")
    text = last["content"]
    parts = text if isinstance(text, list) else [{"type": "text", "text": text}]
    last["content"] = parts + [image_part(one, folder) for one in as_list(images)]
    return messages


def turns_of(value: Any) -> tuple[Turn, ...]:
    """The user's scripted turns; none if the value is no list, as where a column counts turns."""
    value = parsed_cell(value)
    return tuple(_turn(item, n) for n, item in enumerate(value, 1)) if isinstance(value, list) else ()


def _turn(item: Any, number: int) -> Turn:
    context: Any = {}
    if isinstance(item, dict):
        given = {key: value for key, value in item.items() if value is not None}
        if given.get("role") == "user":
            del given["role"]
        context = unspelt(given.pop("context", {}))
        if len(given) != 1 or not given.keys() <= {"input", "query", "question", "prompt", "content"}:
            raise UsageError(
                f"turn {number} has the keys {', '.join(map(repr, item))}. A turn is the user's text, or an "
                "object with `input` and perhaps `context`."
            )
        (item,) = given.values()
    text = "" if isinstance(item, dict | list | None) else as_text(item)
    if not (text.strip() and isinstance(context, dict)):
        raise UsageError(
            f"turn {number} needs text as its input, and an object as its context if it has one."
        )
    return Turn(text, context)
