"""What users' code says it spent is counted, priced and held to --max-cost."""

import asyncio

import pytest

from evalmill import Agent, Eval, Fault, Usage, resume
from support.driving import rows, sum_cases
from support.hints import suggested

BILL = []


@pytest.fixture(autouse=True)
def empty_bill():
    BILL.clear()


async def pay(ctx, usd, *, says_so=True):
    await asyncio.sleep(0.005)
    BILL.append(usd)
    if says_so:
        ctx.record(Usage(10, 5, cost_usd=usd), model="own")


async def steady(task, ctx):
    await pay(ctx, 0.1)
    return task.expected


async def cheap_at_first(task, ctx):
    await pay(ctx, 0.001 if task.id == "sum-0" else 0.4)
    return task.expected


async def then_an_outage(task, ctx):
    await pay(ctx, 0.1)
    raise Fault("search", "It is down.")


async def crashes_before_saying(task, ctx):
    is_odd = int(task.expected) % 2 == 0
    await pay(ctx, 0.1, says_so=not is_odd)
    return 1 / 0 if is_odd else task.expected


async def also_through_ctx(task, ctx):
    await ctx.chat("standin/agent", task.input)
    return await steady(task, ctx)


class Subclass(Agent):
    name, identity = "own", {}

    async def answer(self, task, ctx):
        return await steady(task, ctx)


async def paying_check(output, ctx):
    await pay(ctx, 0.1)
    return True


async def paying_tool(ctx):
    await pay(ctx, 0.1)


async def uses_a_tool(task, ctx):
    await ctx.tools.call("paying_tool")
    return task.expected


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"agent": agent}
            for agent in (steady, cheap_at_first, then_an_outage, also_through_ctx, Subclass())
        ),
        {"agent": uses_a_tool, "tools": [paying_tool]},
        {"agent": str.lower, "check": paying_check},
    ],
)
def test_the_cap_holds_over_resumes_and_all_spend_is_counted(options):
    evaluation = Eval(sum_cases(200), **{"check": "exact", "reuse": True, "quiet": True} | options)
    run = evaluation.run("run", max_cost=1.05)
    for cap in (1.05, 1.05, 2.05):
        assert run.summary["stopped"]["kind"] == "budget"
        assert run.summary["spend"]["cost_usd"] == pytest.approx(sum(BILL))
        run = evaluation.run("run", max_cost=cap)
        assert cap - 0.45 < sum(BILL) <= cap


def test_a_task_that_breaks_off_before_saying_what_it_spent_counts_as_the_dearest():
    spend = (
        Eval(sum_cases(200), agent=crashes_before_saying, check="exact").run(max_cost=1.05).summary["spend"]
    )
    assert sum(BILL) == pytest.approx(1.0)
    assert (spend["known_cost_usd"], spend["assumed_usd"]) == pytest.approx((0.5, 0.5))


def test_the_spend_of_tasks_that_end_in_errors_is_counted_with_no_cap():
    Eval(sum_cases(30), agent=then_an_outage, check="exact").run("run")
    assert resume("run").summary["spend"]["cost_usd"] == pytest.approx(6.0)


def tokens_of(model):
    def agent(task, ctx):
        ctx.record(Usage(1000, 1000), model=model)
        return task.expected

    return agent


@pytest.mark.parametrize("model", ["own", "openai/own", "own-2026-03-01"])
def test_recorded_tokens_are_priced(model):
    run = Eval(sum_cases(3), agent=tokens_of(model), check="exact", prices={"openai/own": "1,2"}).run()
    assert [row["cost_usd"] for row in rows(run.path)] == pytest.approx([0.003] * 3)
    assert run.summary["spend"]["cost_usd"] == pytest.approx(0.009)


def test_tokens_with_no_price_stop_a_capped_run_until_one_is_given():
    evaluation = Eval(sum_cases(9), agent=tokens_of("own"), check="exact", version="1", max_cost=1)
    run = evaluation.run("run")
    assert (run.exit_code, len(rows("run"))) == (3, 1)
    [[_, price]] = suggested(run.summary["stopped"]["message"].replace("INPUT,OUTPUT", "1;2"), "--price")
    run = evaluation.run("run", prices=[price.replace(";", ",")])
    assert (run.exit_code, run.summary["spend"]["cost_usd"]) == (0, pytest.approx(9 * 0.003))


async def spends_on(task, ctx):
    for _ in range(40):
        await pay(ctx, 0.1)
    return task.expected


def spends_on_in_a_thread(task, ctx):
    for _ in range(40):
        BILL.append(0.1)
        ctx.record(Usage(1, 1, cost_usd=0.1))
    return task.expected


@pytest.mark.parametrize("agent", [spends_on, spends_on_in_a_thread])
def test_a_task_that_goes_on_spending_is_stopped_at_its_first_call_past_the_cap(agent):
    summary = Eval(sum_cases(3), agent=agent, check="exact").run(max_cost=1).summary
    assert (summary["stopped"]["kind"], summary["variants"][0]["pending"]) == ("budget", 3)
    assert summary["spend"]["known_cost_usd"] == pytest.approx(sum(BILL)) == 1.1
