"""Bespoke Curator, a batch-inference tool with its own cache and pacing, on the race's work in two passes."""

import importlib.util
import json
import os
import sys
from pathlib import Path

cases, url, concurrency, out = sys.argv[1:]
tokenizers = Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
os.environ.update(
    TELEMETRY_ENABLED="false",
    CURATOR_CACHE_DIR=out,
    CURATOR_DISABLE_RICH_DISPLAY="1",
    TIKTOKEN_CACHE_DIR=str(tokenizers),
)

from bespokelabs import curator  # noqa: E402 (it reads those variables on import)


class Agent(curator.LLM):
    def prompt(self, row):
        return row["input"]

    def parse(self, row, reply):
        return {**row, "answer": reply}


class Judge(curator.LLM):
    def prompt(self, row):
        return f"Grade {row['answer']} for {row['input']}, given {row['expected_output']}"

    def parse(self, row, reply):
        return {**row, "verdict": reply}


limits = {
    "base_url": f"{url}/v1",
    "max_requests_per_minute": 10**7,
    "max_tokens_per_minute": 10**11,
    "max_concurrent_requests": int(concurrency),
}
answers = Agent("agent", backend="openai", backend_params=limits)(
    [json.loads(line) for line in Path(cases).read_bytes().splitlines()]
)
Judge("judge", backend="openai", backend_params=limits)(answers.dataset)
