"""Models, agents and tools for the tests of advice. Once they are rightly called, all give the same answers."""

import re

import anyio

from evalmill import Agent, Stage, Usage
from evalmill.frameworks.agent import FrameworkAgent
from evalmill.frameworks.runners.base import FrameworkRunner
from evalmill.standin.exchange import error
from support.agent_servers import NOT_FOUND, Raw, sse

CASES = [{"id": f"sum-{a}", "input": f"What is {a} + 7?", "expected": str(a + 7)} for a in (1, 2, 5)]
RIGHT = [("failed", "The answer is 13."), ("passed", "The answer is 8."), ("passed", "The answer is 9.")]
SLOW_S = 0.3


def solve(input):
    a, b = map(int, re.search(r"(\d+) \+ (\d+)", input).groups())
    return f"The answer is {a + b + (a == 5)}."


def models(request):
    """A script for the stand-in, whose models behave as they are named."""
    body = request.body or {}
    cap = body.get("max_tokens") or body.get("max_completion_tokens") or 1000
    if "typo" in request.model:
        return error(404, "model_not_found", "The model does not exist.")
    if cap < 10:
        return {"content": "The", "finish_reason": "length"}
    if "refusing" in request.model:
        return {"content": "", "finish_reason": "content_filter"}
    return None


class Service:
    """An HTTP agent, which behaves as its path says. The query names a header that it requires."""

    def __init__(self):
        self._heard = set()

    def __call__(self, request):
        if request.query and request.headers.get(request.query) not in ("Bearer opens", "agent.test"):
            return Raw({"detail": "Not authenticated"}, 401)
        if request.path == "/chain/input_schema":
            return {"type": "object", "properties": {"sum": {"type": "string"}, "tone": {"type": "string"}}}
        if request.method == "GET":
            return NOT_FOUND
        if request.path == "/question" and "question" not in request.body:
            return Raw({"detail": "Field required"}, 422)
        text = solve(f"{request.body} 0 + 0")
        if request.path == "/flaky" and "9" in text and text not in self._heard:
            self._heard.add(text)
            return Raw(["{"], cut=True)
        return {
            "/stream": sse({"type": "token", "data": {"token": text}}),
            "/slow": Raw([SLOW_S, {"output": text}]),
            "/tokens": {"output": text, "tokens": {"input": 9, "output": 9}},
            "/paid": {"output": text, "cost": 0.1},
            "/nested": {"data": {"said": text}},
        }.get(request.path, {"output": text})


async def asks(input, ctx, model):
    return (await ctx.chat(model, input)).text


async def asks_briefly(input, ctx, model):
    return (await ctx.chat(model, input, max_tokens=5)).text


def with_working(input):
    return {"said": solve(input), "working": [7]}


def reports_tokens(input, ctx):
    ctx.record(Usage(1000, 1000), model="own")
    return solve(input)


async def uses_tool(input, ctx):
    [name] = ctx.tools
    return (await ctx.tools.call(name, {"input": input})).text


async def slow_tool(input: str):
    await anyio.sleep(SLOW_S)
    return solve(input)


def desk_tool(input: str, environment):
    return environment.solve(input)


class Desk:
    solve = staticmethod(solve)


def has_desk(environment):
    return isinstance(environment, Desk)


class Solver(Agent):
    name, identity = "solver", {}

    async def answer(self, task, ctx):
        return solve(task.input)


class Adapter:
    """Answers without a request, if it has the `base_url` that it needs."""

    def __init__(self, endpoint=None, base_url=None):
        self.address = base_url or endpoint

    async def execute(self, query, context=None):
        return {"output": solve(query)} if self.address else {"error": "No address."}


class Functions(FrameworkRunner):
    """A framework whose agents are plain functions."""

    native_tool = staticmethod(lambda tool: tool)

    def reply(self, content):
        return self.agent(content)


def make_solver():
    return solve


def make_for(model):
    return solve


def look(task):
    return None


solver, first_stage = Solver(), Stage(look, "setup")
factory, factory_for_model = FrameworkAgent(Functions, make_solver), FrameworkAgent(Functions, make_for)
