"""Prompts are cached where that saves money, by the bill of a stand-in that follows the providers' rules."""

import copy
import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval
from evalmill.cli.show import show_summary
from evalmill.cost import catalog
from evalmill.models import prompt_cache
from evalmill.models.prefixes import marked, prefixes_of
from evalmill.records import text_of
from evalmill.standin import Response
from support.driving import rows
from support.tool_use import wants

CLAUDE, GPT, OLDER_GPT = "anthropic/claude-sonnet-5", "openai/gpt-6-luna", "openai/gpt-5.4"
_folders = count()


def text(seed, size=12_000, gap="\n"):
    return "".join(f"Fact {n:04} of document {seed:04} is here.{gap}" for n in range(size // 36))


def questions(number, before=lambda _: ""):
    return [{"input": f"{before(n)}What is {n} + 7?", "expected": str(n + 7)} for n in range(number)]


def look_up(page: int) -> str:
    """Read a page."""
    return text(page, 2000)


def calls_tools(times):
    def script(request):
        done = sum(message["role"] == "assistant" for message in request.body["messages"])
        return wants(("look_up", {"page": done})) if done < times else "7"

    return script


@pytest.fixture
def run(provider):
    """Runs an eval, and gives the stand-in and what the prompts cost as a share of their plain price."""

    def run(cases, model=CLAUDE, script=None, **options):
        server = provider(caching=True, latency=0.02, spread=0, script=script)
        options = {"checks": ["number"], **({} if "agent" in options else {"model": model}), **options}
        summary = Eval(cases, **options).run(f"run{next(_folders)}").summary
        bill, row = server.stats(), catalog.describe(*model.split("/"))
        assert summary["complete"]
        assert summary["spend"]["cost_usd"] == pytest.approx(bill["usd"])
        tokens_in = summary["spend"]["input_tokens"]
        for_input = bill["usd"] - bill["output_tokens"] * row["output_cost_per_token"]
        plain = tokens_in * row["input_cost_per_token"]
        assert summary["spend"]["cache_saved_usd"] == pytest.approx(plain - for_input)
        return server, round(for_input / plain, 6)

    return run


@pytest.mark.parametrize(("tasks", "options"), [(1, {}), (4, {"max_cost": 50})])
def test_a_long_tool_loop_reads_its_earlier_turns(run, tasks, options):
    _, share = run(questions(tasks), script=calls_tools(29), tools=[look_up], max_turns=30, **options)
    assert share < 0.22


@pytest.mark.parametrize(("times", "most"), [(0, 1), (1, 0.85), (2, 0.6)])
def test_a_short_tool_loop_never_costs_more(run, times, most):
    _, share = run(questions(8, text), script=calls_tools(times), tools=[look_up])
    assert share <= most


@pytest.mark.parametrize(("turns", "most"), [(2, 1), (6, 0.6)])
def test_a_conversation_reads_its_earlier_turns(run, turns, most):
    cases = [
        {"turns": [f"{text(n)}What is 1 + 6?"] + ["And 2 + 5?"] * (turns - 1), "expected": "7"}
        for n in range(8)
    ]
    assert run(cases)[1] <= most


def with_examples(n):
    pair = [{"role": "user", "content": text(n)}, {"role": "assistant", "content": "1"}]
    return {"input": [*pair * 3, {"role": "user", "content": "What is 1 + 6?"}], "expected": "7"}


@pytest.mark.parametrize("concurrency", [1, None])
@pytest.mark.parametrize("cases", [questions(12, text), [*map(with_examples, range(12))], questions(12)])
def test_distinct_prompts_are_not_marked(run, cases, concurrency):
    server, share = run(cases, concurrency=concurrency, system="Be brief.")
    assert share == 1
    assert "cache_control" not in json.dumps(server.requests)


def test_openai_stops_writing_prompts_that_nothing_reads(run):
    assert run(questions(60, text), GPT, concurrency=4)[1] < 1.12


@pytest.mark.parametrize("model", [CLAUDE, GPT, OLDER_GPT])
@pytest.mark.parametrize(
    ("cases", "options"),
    [
        (questions(20), {"system": text(0)}),
        (questions(20), {"system": text(0), "concurrency": 1}),
        (questions(20, lambda _: text(0)), {}),
        (questions(20, lambda _: text(0, 40_000, gap=" ")), {}),
        (questions(1, text), {"repeats": 20}),
    ],
)
def test_a_shared_prefix_is_written_once(run, model, cases, options):
    assert run(cases, model, **options)[1] < 0.21


def test_shared_tools_are_written_once(run):
    def described(page: int) -> str:
        return ""

    described.__doc__ = text(0, gap=" ")
    assert run(questions(20), tools=[described])[1] < 0.2


@pytest.mark.parametrize("concurrency", [2, None])
def test_documents_that_a_few_cases_share_are_each_written_once(run, concurrency):
    _, share = run(questions(40, lambda n: text(n // 4)), system=text(99), concurrency=concurrency)
    assert share < (0.4 if concurrency else 0.3)


@pytest.mark.parametrize("concurrency", [2, None])
def test_two_tries_cost_less_than_twice_one(run, concurrency):
    assert run(questions(20, text), repeats=2, concurrency=concurrency)[1] < 0.75


def test_a_judges_rubric_is_cached_with_its_text_unchanged(run):
    cases = [case | {"output": "7"} for case in questions(20)]
    verdict = '{"reasoning": "", "score": 1}'
    options = {"agent": "recorded", "checks": ["judge"], "judge_model": CLAUDE, "rubric": text(0)}
    server, share = run(cases, script=lambda _: verdict, **options)
    assert share < 0.25
    assert all(text(0).strip() in text_of(request["messages"][0]) for request in server.requests)


def test_caching_can_be_turned_off_and_on_with_no_call_repeated(provider):
    server, options = provider(caching=True), {"model": CLAUDE, "checks": ["number"], "system": text(0)}
    Eval(questions(4), prompt_cache="off", **options).run("run")
    assert "cache_control" not in json.dumps(server.requests)
    Eval(questions(8), **options).run("run")
    assert (len(server.requests), json.dumps(server.requests).count("cache_control")) == (8, 4)
    assert "cache_control" not in str(rows("run", "traces"))


@pytest.mark.parametrize(
    ("price", "said"),
    [
        ("2,8,0.2,2.5", "Prompt caching saved $0.0147, net of its writes: 8,991 of"),
        ("2,8", None),
        (None, None),
    ],
)
def test_the_summary_gives_a_saving_only_at_known_rates(provider, capsys, price, said):
    provider(caching=True)
    prices = {"anthropic/own": price} if price else {}
    found = Eval(questions(4), model="anthropic/own", checks=["number"], system=text(0), prices=prices).run(
        "run"
    )
    show_summary(found.summary, as_json=False)
    shown = " ".join(capsys.readouterr().out.split())
    assert "input tokens were read from the provider's cache" in shown
    assert said in shown if said else "saved" not in shown
    assert (found.summary["spend"]["cache_saved_usd"] is None) == (said is None)


@pytest.mark.parametrize(
    ("strict", "model"),
    [("openai", GPT), ("anthropic", CLAUDE), ("openrouter", "openrouter/anthropic/claude-sonnet-5")],
)
def test_each_provider_takes_its_marks(provider, strict, model):
    server = provider(strict=strict, script=calls_tools(3))
    found = Eval(questions(4), model=model, checks=["number"], system=text(0), tools=[look_up]).run("run")
    bill = server.stats()
    assert (found.summary["complete"], bill["refused"]) == (True, 0)
    assert bill["cache_read_tokens"] > 0.75 * found.summary["spend"]["input_tokens"]
    assert found.summary["spend"]["cost_usd"] > 0


def test_a_users_own_marks_are_the_only_ones(run):
    own = [{"type": "text", "text": text(0), "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    cases = [
        case
        | {
            "input": [
                {"role": "system", "content": own},
                {"role": "user", "content": text(1) + case["input"]},
            ]
        }
        for case in questions(6)
    ]
    server, _ = run(cases)
    assert json.dumps(server.requests).count("cache_control") == 6
    assert server.stats()["cache_write_1h_tokens"] == len(text(0)) // 4


@pytest.mark.parametrize(("model", "mark"), [(CLAUDE, "cache_control"), (GPT, "prompt_cache_breakpoint")])
def test_a_gateway_that_refuses_marks_gets_none(provider, model, mark):
    refusal = Response(400, body={"error": {"message": f"Unknown parameter: messages[0].content[0].{mark}"}})
    server = provider(script=lambda request: refusal if mark.encode() in request.raw else None)
    assert Eval(questions(70), model=model, checks=["number"], system=text(0)).run("run").summary["complete"]
    assert 70 < len(server.requests) < 80


@pytest.mark.parametrize("trouble", [Response(500), Response(429), Response(delay=1)])
def test_another_call_goes_ahead_when_the_first_fails_or_is_slow(run, monkeypatch, trouble):
    monkeypatch.setattr(prompt_cache, "PATIENCE_S", 0.3)
    troubles = [trouble]
    _, share = run(questions(20), script=lambda _: troubles.pop() if troubles else None, system=text(0))
    assert share < 0.25


@pytest.mark.parametrize("system", ["Be brief.", text(0, 2000)], ids=len)
def test_prompts_too_short_to_cache_wait_for_no_other(provider, monkeypatch, system):
    monkeypatch.setattr(prompt_cache, "PATIENCE_S", 600)
    troubles = [Response(hang=True)]
    server = provider(script=lambda _: troubles.pop() if troubles else None)
    Eval(questions(4), model=CLAUDE, checks=["number"], system=system, timeout=1).run("run")
    assert server.requests[-1] == server.requests[0]  # The others were done before it was sent again.


_TEXT = st.lists(st.sampled_from(["word " * 90, "\n", " " * 700, "é" * 300, "x" * 1500]), max_size=8).map(
    "".join
)
_PARTS = st.lists(st.builds(lambda text: {"type": "text", "text": text}, _TEXT), max_size=3)
_ROLES = st.sampled_from(["system", "user", "assistant", "tool"])


@given(st.lists(st.fixed_dictionaries({"role": _ROLES, "content": _TEXT | _PARTS}), max_size=4), st.data())
def test_marks_change_no_text_and_make_no_blank_block(messages, data):
    def blanks(messages):
        contents = ([{"text": it}] if isinstance(it := each["content"], str) else it for each in messages)
        return sum(not part["text"].strip() for parts in contents for part in parts)

    request = {"messages": messages}
    before, prefixes = copy.deepcopy(request), [*prefixes_of(request)]
    marks, splits = ([each for each in prefixes if data.draw(st.booleans())] for _ in range(2))
    after = marked(request, prompt_cache._ANTHROPIC, marks, splits)
    assert request == before
    assert [*map(text_of, after["messages"])] == [*map(text_of, messages)]
    assert json.dumps(after).count("cache_control") == len(marks)
    assert blanks(after["messages"]) == blanks(messages)
