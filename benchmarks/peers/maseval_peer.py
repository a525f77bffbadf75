"""MASEval on the race's work, with its OpenAI adapter, worker threads and file logger."""

import json
import sys
from pathlib import Path

from maseval import AgentAdapter, Benchmark, Environment, Evaluator, Task
from maseval.core.callbacks import FileResultLogger
from maseval.interface.inference.openai import OpenAIModelAdapter
from openai import OpenAI

cases, url, concurrency, out = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key="k")


class Empty(Environment):
    def setup_state(self, data):
        return {}

    def create_tools(self):
        return {}


class Asker(AgentAdapter):
    def _run_agent(self, query):
        return self.agent.generate(query)


class Judge(Evaluator):
    def __init__(self, task, environment):
        self.task = task

    def filter_traces(self, traces):
        return traces

    def __call__(self, traces, final_answer=None):
        prompt = f"Grade {final_answer} for {self.task.query}, given {self.task.evaluation_data}"
        return json.loads(OpenAIModelAdapter(client, "judge").generate(prompt))


class Sums(Benchmark):
    def setup_environment(self, agent_data, task, *a, **k):
        return Empty({})

    def get_model_adapter(self, model_id, **k):
        return OpenAIModelAdapter(client, model_id)

    def setup_evaluators(self, environment, task, *a, **k):
        return [Judge(task, environment)]

    def run_agents(self, agents, task, environment, query):
        return agents[0].run(query)

    def evaluate(self, evaluators, agents, final_answer, traces):
        return [e(traces, final_answer) for e in evaluators]

    def setup_agents(self, *a, **k):
        agent = Asker(self.get_model_adapter("agent"), "agent")
        return [agent], {"agent": agent}


tasks = [
    Task(query=r["input"], evaluation_data={"expected": r["expected_output"]})
    for r in map(json.loads, Path(cases).read_bytes().splitlines())
]
reports = Sums(num_workers=int(concurrency), progress_bar=False, callbacks=[FileResultLogger(out)]).run(
    tasks, agent_data={}
)
sys.exit(any(r["status"] != "success" for r in reports))
