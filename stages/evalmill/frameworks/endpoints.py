"""The address of a task's endpoint, apart from its server, which is slow to import."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """What to give an OpenAI client as its base URL and its API key."""

    url: str
    key: str = field(repr=False)
