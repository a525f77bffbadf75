"""The bottleneck is named only where there is one."""

from evalmill import Eval
from evalmill.config.limits import LimitSettings
from evalmill.models import Models
from evalmill.run.bottleneck import find_bottleneck
from evalmill.standin import Response
from evalmill_pipeline.stages import StageStats
from support.driving import sum_cases


def run(count, **options):
    return Eval(sum_cases(count), model="openai/gpt-4o", checks=["number"], **options).run("run").summary


def test_the_budget_is_named_when_its_reservations_set_the_pace(provider):
    provider(latency=0.2)
    summary = run(8, max_tokens=8000, max_cost=0.1)
    assert (summary["complete"], summary["bottleneck"]["name"]) == (True, "--max-cost 0.1")


def test_an_ample_budget_is_not_named(provider):
    provider(latency=0.6)
    assert run(8, max_tokens=10, max_cost=100)["bottleneck"]["name"] == "execute stage"


def test_a_run_stopped_by_a_fault_names_none(provider):
    refusal = Response(401, {"error": {"message": "Bad key."}}, delay=1.2)
    provider(script=lambda request: refusal if "is 3 +" in request.prompt else None)
    summary = run(4)
    assert (summary["stopped"]["kind"], summary["bottleneck"]) == ("bad_key", None)


def test_the_disk_is_named_only_if_writing_took_much_of_a_run_of_some_length():
    def named(busy_s, wall_s):
        stages = [StageStats("aggregate", concurrency=1, peak=1, done=5, busy_s=busy_s)]
        return find_bottleneck(Models(LimitSettings()), stages, wall_s, 0)

    assert named(0.09, 0.1) is None
    assert named(0.09, 10) is None
    assert "faster disk" in named(9, 10)["advice"]
