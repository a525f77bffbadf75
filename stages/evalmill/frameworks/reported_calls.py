"""Adding what a framework reports to what evalmill has seen for itself, with nothing counted twice."""

from collections import Counter

from evalmill.records import Call, Usage


def untraced(reported: list[Call], seen: list[Call], *, are_totals: bool) -> list[Call]:
    """The reported calls that did not go through evalmill."""
    if not seen:
        return reported
    if are_totals:
        more_in, more_out = (ours - theirs for ours, theirs in zip(_sum(reported), _sum(seen), strict=True))
        return [Call(usage=Usage(more_in, more_out))] if min(more_in, more_out) > 0 else []
    unmatched, rest = Counter(map(_tokens, seen)), []
    for call in reported:
        if unmatched[_tokens(call)]:
            unmatched[_tokens(call)] -= 1
        else:
            rest.append(call)
    # A streamed reply is often reported with no count, and is then one of those that are left.
    uncounted = [call for call in rest if _tokens(call) == (0, 0)]
    return [call for call in rest if _tokens(call) != (0, 0)] + uncounted[unmatched.total() :]


def _tokens(call: Call) -> tuple[int, int]:
    return call.usage.input_tokens or 0, call.usage.output_tokens or 0


def _sum(calls: list[Call]) -> tuple[int, int]:
    counts = [_tokens(call) for call in calls]
    return sum(count[0] for count in counts), sum(count[1] for count in counts)
