"""The floor for an HTTP agent: only its calls, on aiohttp and uvloop. No case is read, and nothing is kept."""

import asyncio
import sys

import aiohttp
import orjson
import uvloop

url, count, concurrency = sys.argv[1:]


async def main():
    numbers = iter(range(int(count)))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def work():
            for number in numbers:
                async with session.post(url, data=orjson.dumps({"query": f"What is {number} + 7?"})) as reply:
                    orjson.loads(await reply.read())

        await asyncio.gather(*(work() for _ in range(int(concurrency))))


uvloop.run(main())
