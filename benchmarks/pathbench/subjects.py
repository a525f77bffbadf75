"""A user's own code, as evalmill runs it. The floors share the tool and the environment."""

MODEL = "openai/agent"
USER_MESSAGES = 3


async def async_agent(input, ctx):
    return await ctx.chat(MODEL, input)


def sync_agent(input, ctx):
    return ctx.chat_sync(MODEL, input)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Till:
    def __init__(self):
        self.state = {"sums": []}
        self.tools = [self.add]

    def add(self, a: int, b: int) -> int:
        """Add two numbers, and keep the sum."""
        self.state["sums"].append(a + b)
        return a + b


def kept_each_sum(state):
    return len(state["sums"]) == USER_MESSAGES
