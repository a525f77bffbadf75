"""Puts into words which limit held a run back."""

from collections.abc import Iterable

from evalmill.models.rate_limited import Channel
from evalmill_pipeline.ratelimit.window import QUICK

_REAL_SHARE = 0.3
_ASK = "A higher quota from the provider would lift it."


def name_bottleneck(channels: Iterable[Channel], seconds: float) -> tuple[str, str] | None:
    waits = [(held, holder, channel) for channel in channels for holder, held in channel.pacer.held.items()]
    held, holder, channel = max(
        (wait for wait in waits if wait[1] != "ramp"), key=lambda wait: wait[0], default=(0, "", None)
    )
    if channel is None or held < max(1, _REAL_SHARE * seconds):
        return None
    if holder == "queue" and channel.pacer.latency < QUICK:
        return None
    limit, advice = _describe(holder, channel)
    return (
        f"{channel.name} {limit}",
        f"Calls waited for it {min(1, held / seconds):.0%} of the time. {advice}",
    )


def _describe(holder: str, channel: Channel) -> tuple[str, str]:
    pacer = channel.pacer
    if mirror := pacer.mirrors.get(holder):
        shorter = "" if holder == "requests" else " So would shorter prompts or a lower --max-tokens."
        return f"quota of {mirror.per_minute:,.0f} {holder} a minute", _ASK + shorter
    per_minute = f"about {pacer.prober.pace.rate * 60:,.0f} " if pacer.prober.pace else ""
    return {
        "pace": (f"quota of {per_minute}requests a minute", _ASK),
        "pause": ("Retry-After pauses", _ASK),
        "slots": ("limit on calls in flight", "The server refuses more at once; give it more slots."),
        "queue": ("capacity", "More calls at once only queue at the server; give it more capacity."),
        "concurrency": (f"--concurrency {pacer.concurrency}", "Raise --concurrency, or leave it unset."),
        "per_minute": (f"--rpm {pacer.per_minute or 0:g}", "Raise --rpm, or leave it unset."),
        "ceiling": ("--tpm", "Raise --tpm, leave it unset, or lower --max-tokens."),
        "sockets": (f"limit of {pacer.sockets} connections", "Raise the open-file limit (ulimit -Hn)."),
        "outage": ("outage", "The provider was down."),
    }[holder]
