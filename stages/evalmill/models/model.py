import time
import asyncio
from typing import Any
from evalmill.errors import Trouble
from evalmill.models import catalog
from evalmill.models.direct import Direct
from evalmill.models.faults import Passing
from evalmill.models.prices import FREE, Price
from evalmill.models.replies import read_choice, read_usage
from evalmill.records import Reply, Role, Usage


class Model:
    def __init__(self, name: str, models: Any) -> None:
        self.name, self._models = name, models
        row = catalog.describe(*name.split("/", 1))
        self.transport = Direct(name, row, models.http)
        self.endpoint = self.transport.endpoint
        self.structured_output = bool(row.get("supports_response_schema"))
        self._price = FREE if name.startswith("standin/") else Price.listed(row)
        self._open = False
        self._slots = asyncio.Semaphore(models.settings.concurrency or 64)

    def verify(self, params: dict[str, Any]) -> None:
        self.transport.check_access()
        self.transport.check_params(params)

    def estimate(self, request: dict[str, Any]) -> Usage:
        tokens = len(self.transport.pack(request)) // 4
        return Usage(tokens, 300, cost_usd=self._price and self._price.cost(tokens, 300))

    async def call(self, request: dict[str, Any], role: Role) -> Reply:
        if not self._open:
            self._open = True
            await self.transport.open()
        self._models.roles.add(role)
        attempts = 0
        while True:
            attempts += 1
            async with self._slots:
                if self._models.halted:
                    raise self._models.halted
                start = time.monotonic()
                try:
                    data, _ = await self.transport.send(self.transport.pack(request))
                    message, reason = read_choice(data, ())
                    return Reply(
                        message, reason, read_usage(data, self._price), time.monotonic() - start, attempts
                    )
                except Trouble as trouble:
                    trouble.attempts = attempts
                    if not isinstance(trouble, Passing) or attempts > self._models.settings.retries:
                        raise
            await asyncio.sleep(0.1)
