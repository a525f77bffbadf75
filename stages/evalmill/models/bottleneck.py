"""Puts into words which limit held a run back."""

from collections.abc import Iterable

from evalmill.models.headers import OUTPUT_TOKENS, REQUESTS, TOKENS
from evalmill.models.rate_limited import Channel
from evalmill_pipeline.ratelimit.window import QUICK_REPLY_S

_REAL_SHARE = 0.3
_ASK = "A higher quota from the provider would lift it."
_SHORTER = {
    REQUESTS: "",
    TOKENS: " So would shorter prompts or a lower --max-tokens.",
    OUTPUT_TOKENS: " So would shorter replies.",
}


def name_bottleneck(channels: Iterable[Channel], seconds: float) -> tuple[str, str] | None:
    """The limit that calls waited for longest, and advice, if they waited for much of a run this long."""
    waits = [(held, cause, channel) for channel in channels for cause, held in channel.pacer.held.items()]
    held, cause, channel = max(
        (wait for wait in waits if wait[1] != "ramp"), key=lambda wait: wait[0], default=(0, "", None)
    )
    if channel is None or held < max(1, _REAL_SHARE * seconds):
        return None
    if cause == "queue" and (channel.pacer.latency < QUICK_REPLY_S or not channel.pacer.server_queues):
        return None
    limit, advice = _describe(cause, channel)
    return (
        f"{channel.name} {limit}",
        f"Calls waited for it {min(1, held / seconds):.0%} of the time. {advice}",
    )


def _describe(cause: str, channel: Channel) -> tuple[str, str]:
    pacer = channel.pacer
    if bucket := pacer.buckets.get(cause):
        shorter = _SHORTER.get(cause, " So would shorter prompts.")
        return f"quota of {bucket.per_minute:,.0f} {cause} a minute", _ASK + shorter
    per_minute = f"about {pacer.discovery.pace.rate * 60:,.0f} " if pacer.discovery.pace else ""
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
    }[cause]
