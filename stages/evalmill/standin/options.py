"""The stand-in's options, declared once for `StandIn(...)` and `evalmill standin`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any


def _option(default: object, kind: type, text: str, most: float = math.inf) -> Any:
    return field(default=default, metadata={"type": kind, "help": text, "most": most})


@dataclass(frozen=True, slots=True, kw_only=True)
class StandInOptions:
    port: int = _option(0, int, "The port on 127.0.0.1; 0 picks a free one.", most=65535)
    strict: str | None = _option(None, str, "Be this provider, such as openai, and refuse what it refuses.")
    context: int | None = _option(
        None, int, "Tokens that a strict model's context holds, in place of its own."
    )
    latency: float = _option(0, float, "Median seconds per reply.")
    spread: float = _option(0.5, float, "Sigma of the log-normal latency.", most=10)
    token_time: float = _option(0, float, "Seconds per token of output, after the latency.")
    proxy_timeout: float = _option(
        0, float, "Seconds of silence after which a proxy ends a request; 0 is never."
    )
    caching: bool = _option(False, bool, "Cache prompts as the providers do, and count tools as tokens.")
    rpm: float = _option(0, float, "Requests per minute, per model; 0 is no limit.")
    tpm: float = _option(0, float, "Tokens per minute, per model; 0 is no limit.")
    otpm: float = _option(
        0, float, "Output tokens per minute, per model, on Anthropic's route; 0 is no limit."
    )
    burst: float = _option(1, float, "Seconds of quota that may be spent at once.")
    slots: int | None = _option(None, int, "Requests in flight beyond which it answers 429.")
    no_headers: bool = _option(False, bool, "Send no rate-limit or Retry-After headers.")
    faults: float = _option(0, float, "Share of requests that get a 5xx or a broken connection.", most=1)
    credit: int | None = _option(None, int, "Replies after which the account is out of credit.")
    pad: int = _option(0, int, "Filler words before each answer.")
    replay: str | None = _option(None, str, 'JSON Lines of {"input", "output"} to answer from.')
    seed: int = _option(0, int, "Seed of the latencies and faults.")
    no_repeats: bool = _option(False, bool, "Don't count repeated prompts, which takes memory for each.")
    batch_latency: float = _option(0, float, "Seconds before a batch is worked through.")
    batch_finishes: int | None = _option(None, int, "Requests that a batch finishes before it expires.")
    batch_queue: int | None = _option(None, int, "Queued requests beyond which an OpenAI batch fails.")
    no_batches: bool = _option(False, bool, "Have no batch endpoints.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, most = getattr(self, option.name), option.metadata["most"]
            if isinstance(value, int | float) and not (0 <= value <= most and math.isfinite(value)):
                allowed = "a number, 0 or more" if most == math.inf else f"from 0 to {most}"
                raise ValueError(f"The stand-in's {option.name} is {value}. It must be {allowed}.")
