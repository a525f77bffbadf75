from typing import Self
from evalmill.errors import Halted
from evalmill.models.http import Http
from evalmill.models.model import Model
from evalmill.models.providers import qualify
from evalmill.records import Role
from evalmill.settings.limits import LimitSettings


class Models:
    def __init__(self, settings: LimitSettings) -> None:
        self.settings = settings
        self.http = Http(settings.timeout)
        self.halted: Halted | None = None
        self.roles: set[Role] = set()
        self.spent = 0.0
        self._models: dict[str, Model] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()
        for model in self._models.values():
            await model.transport.close()

    def count_spent(self, usd: float) -> None:
        self.spent += usd

    def get(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = Model(qualify(name), self)
        return self._models[name]

    def halt(self, kind: str, message: str) -> None:
        self.halted = self.halted or Halted(kind, message)

    def width(self, role: Role) -> int:
        return (self.settings.concurrency or 64) + 8 if role in self.roles else 0

    def bottleneck(self) -> tuple[str, str] | None:
        return None
