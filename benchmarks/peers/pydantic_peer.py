"""pydantic-evals on the race's work. It keeps results in memory only."""

import json
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import LLMJudge

cases, url, concurrency, _ = sys.argv[1:]
provider = OpenAIProvider(base_url=f"{url}/v1", api_key="k")
agent = Agent(OpenAIChatModel("agent", provider=provider))
judge = LLMJudge(
    "Agrees with the expected output.",
    model=OpenAIChatModel("judge", provider=provider),
    include_input=True,
    include_expected_output=True,
)


async def answer(question):
    return (await agent.run(question)).output


rows = [
    Case(name=r["id"], inputs=r["input"], expected_output=r["expected_output"])
    for r in map(json.loads, Path(cases).read_bytes().splitlines())
]
report = Dataset(name="sums", cases=rows, evaluators=[judge]).evaluate_sync(
    answer, max_concurrency=int(concurrency), progress=False
)
sys.exit(bool(report.failures))
