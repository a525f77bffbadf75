"""One Benchmark subclass for both tools, which differ only in the import. It calls no model."""

import importlib
import json
import sys

package, count = sys.argv[1], int(sys.argv[2])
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


tasks = [tool.Task(f"{a}+7", id=f"sum-{a}", evaluation_data={"sum": str(a + 7)}) for a in range(count)]
reports = Sums(num_workers=int(sys.argv[3]), progress_bar=False).run(tasks, agent_data={})
print(json.dumps({report["task_id"]: report["eval"] for report in reports}))
