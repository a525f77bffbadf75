"""The script people write by hand: litellm under a semaphore, a line of JSON per result."""

import asyncio
import json
import sys
from pathlib import Path

import litellm

cases, url, concurrency, out = sys.argv[1:]


async def ask(model, prompt):
    messages = [{"role": "user", "content": prompt}]
    reply = await litellm.acompletion(
        f"openai/{model}", messages, api_base=f"{url}/v1", api_key="k", num_retries=5
    )
    return reply.choices[0].message.content


async def main():
    rows = map(json.loads, Path(cases).read_bytes().splitlines())

    async def work(results):
        for row in rows:
            answer = await ask("agent", row["input"])
            verdict = await ask("judge", f"Grade {answer} for {row['input']}, given {row['expected_output']}")
            print(json.dumps({**row, "answer": answer, "verdict": verdict}), file=results)

    with Path(out, "results.jsonl").open("w") as results:
        await asyncio.gather(*(work(results) for _ in range(int(concurrency))))


asyncio.run(main())
