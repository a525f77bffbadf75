"""One Benchmark subclass for both tools, which differ only in the import.

Its agent and its evaluator call models if the work is `judged`, and not if it is `plain`.
With 0 workers its hooks run in a bare loop that only gathers the reports.
"""

import importlib
import json
import os
import sys
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlsplit

package, work, count, workers = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
tool = importlib.import_module(package)


class Calculator(tool.Environment):
    def setup_state(self, environment_data):
        return {"calls": 0}

    def create_tools(self):
        return {"add": self.add}

    def add(self, a, b):
        self.state["calls"] += 1
        return a + b + (a % 5 == 0)


class Adder(tool.AgentAdapter):
    def _run_agent(self, query):
        answer = str(self.agent(*map(int, query.split("+"))))
        self.messages = tool.MessageHistory()
        self.messages.add_message("user", query)
        self.messages.add_message("assistant", answer)
        return answer


class IsRight(tool.Evaluator):
    def __init__(self, task, environment):
        self.task, self.environment = task, environment

    def filter_traces(self, traces):
        return traces["agents"]["adder"]

    def __call__(self, traces, final_answer=None):
        passed = final_answer == self.task.evaluation_data["sum"]
        return {"passed": passed, "calls": self.environment.state["calls"], "said": traces["message_count"]}


class Sums(tool.Benchmark):
    def setup_environment(self, agent_data, task, seed_generator):
        return Calculator(task.environment_data)

    def setup_agents(self, agent_data, environment, task, user, seed_generator):
        adder = Adder(environment.get_tool("add"), "adder")
        return [adder], {"adder": adder}

    def setup_evaluators(self, environment, task, agents, user, seed_generator):
        return [IsRight(task, environment)]

    def get_model_adapter(self, model_id, **kwargs):
        raise NotImplementedError

    def run_agents(self, agents, task, environment, query):
        return agents[0].run(query)

    def evaluate(self, evaluators, agents, final_answer, traces):
        return [evaluator(evaluator.filter_traces(traces), final_answer) for evaluator in evaluators]


class Asker(tool.AgentAdapter):
    def _run_agent(self, query):
        return self.agent.generate(f"What is {query.replace('+', ' + ')}?")


class Judge(tool.Evaluator):
    def __init__(self, task, model):
        self.task, self.model = task, model

    def filter_traces(self, traces):
        return traces

    def __call__(self, traces, final_answer=None):
        prompt = f"Grade {final_answer} for {self.task.query}, given {self.task.evaluation_data}"
        return {"answer": final_answer, **json.loads(self.model.generate(prompt))}


class JudgedSums(Sums):
    def __init__(self, **options):
        from openai import OpenAI

        super().__init__(**options)
        self.client = OpenAI()
        self.adapter = importlib.import_module(f"{package}.interface.inference.openai").OpenAIModelAdapter

    def get_model_adapter(self, model_id, **kwargs):
        return self.register("models", model_id, self.adapter(self.client, model_id))

    def setup_agents(self, agent_data, environment, task, user, seed_generator):
        asker = Asker(self.get_model_adapter("agent"), "asker")
        return [asker], {"asker": asker}

    def setup_evaluators(self, environment, task, agents, user, seed_generator):
        return [Judge(task, self.get_model_adapter("judge"))]


class BareModel:
    """The least that a model call can be: one request on a connection that stays open."""

    def __init__(self, name):
        self.name = name
        self.connection = HTTPConnection(urlsplit(os.environ["OPENAI_BASE_URL"]).netloc)

    def generate(self, prompt):
        body = json.dumps({"model": self.name, "messages": [{"role": "user", "content": prompt}]})
        self.connection.request("POST", "/v1/chat/completions", body.encode())
        return json.load(self.connection.getresponse())["choices"][0]["message"]["content"]


def bare_report(benchmark, task):
    environment = benchmark.setup_environment({}, task, None)
    agents, named = benchmark.setup_agents({}, environment, task, None, None)
    evaluators = benchmark.setup_evaluators(environment, task, agents, None, None)
    answer = benchmark.run_agents(agents, task, environment, task.query)
    report = {"task_id": task.id, "task": {"query": task.query, "protocol": task.protocol.to_dict()}}
    for part in ("traces", "config", "usage"):
        gathered = {name: getattr(agent, f"gather_{part}")() for name, agent in named.items()}
        report[part] = {"agents": gathered, "environment": getattr(environment, f"gather_{part}", dict)()}
    return report | {"eval": benchmark.evaluate(evaluators, named, answer, report["traces"])}


tasks = [tool.Task(f"{a}+7", id=f"sum-{a}", evaluation_data={"sum": str(a + 7)}) for a in range(count)]
sums = {"plain": Sums, "judged": JudgedSums}[work](num_workers=workers or 1, progress_bar=False)
if not workers:
    sums.get_model_adapter = cache(BareModel)
reports = sums.run(tasks, agent_data={}) if workers else [bare_report(sums, task) for task in tasks]
print(json.dumps({report["task_id"]: report["eval"] for report in reports}))
