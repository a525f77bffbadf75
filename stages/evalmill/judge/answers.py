"""Taking the answer that checks see out of a model's output."""

import re
from collections.abc import Iterator

_TAG = (
    r"(?i)<(/)?(?:think|thinking|thought|reasoning|scratchpad|seed:think)>"
    r"|\[(/)?THINK\]|<\|(?:begin|(end))_of_thought\|>"
    r"|(?:<\|start\|>assistant)?<\|channel\|>(?:(final)|analysis|commentary)(?:[^<]|<\|constrain\|>){0,200}<\|message\|>"
)


def without_reasoning(output: str, gap: str = "") -> str:
    """The output with a `gap` for each reasoning block. One that is never closed runs to the end."""
    # Where a server drops gpt-oss's special tokens, only the names of its channels are left.
    if "assistantfinal" in output and (channels := re.match(r"(?s).*(?<!`)assistantfinal", output)):
        output = output[channels.end() :].strip()
    elif output.startswith("analysis") and re.match(r"analysis[A-Z][a-z]* [a-z]", output):
        return ""
    if "<|" in output:
        output = re.sub(r"<\|(?:return|end)\|>(?=\s*+\Z)", "", output)
    if "<" not in output and "THINK]" not in output:
        return output
    kept: list[str] = []
    start: int | None = 0
    for tag in _unquoted_tags(output):
        if tag.lastindex:
            if start is not None:  # Some chat templates open the block themselves, in the prompt.
                kept.clear()
            start = tag.end()
        elif start is not None:
            kept.append(output[start : tag.start()])
            start = None
    if start == 0:
        return output
    return gap.join(kept if start is None else [*kept, output[start:]]).strip()


def _unquoted_tags(output: str) -> Iterator[re.Match[str]]:
    """Yield the reasoning tags outside `code`. A closing tag needs backticks on both sides to be code."""
    in_code = False
    for tag in re.finditer(_TAG, output):
        after_tick = output.endswith("`", 0, tag.start())
        before_tick = output.startswith("`", tag.end())
        if not (before_tick and (after_tick or in_code) if tag.lastindex else after_tick):
            yield tag
        in_code = after_tick and not before_tick and not tag.lastindex
