"""A `Benchmark` subclass with sync hooks, one model call and one evaluator.

python -m pathbench.benchmark_class CASES WORKERS
"""

import json
import sys
from pathlib import Path

from evalmill.benchmark import AgentAdapter, Benchmark, Evaluator, Task
from pathbench.subjects import MODEL


class Asker(AgentAdapter):
    def _run_agent(self, query):
        return self.agent.generate(query)


class HasAnswer(Evaluator):
    def __call__(self, traces, final_answer=None):
        return {"passed": final_answer.endswith(f" {self.task.expected}.")}


class Sums(Benchmark):
    def setup_agents(self, agent_data):
        asker = Asker(self.get_model_adapter(agent_data["model"]), "asker")
        return [asker], {"asker": asker}

    def setup_evaluators(self, environment, task):
        return [HasAnswer(task, environment)]


rows = map(json.loads, Path(sys.argv[1]).read_bytes().splitlines())
tasks = [Task(row["question"], id=row["id"], expected=row["answer"]) for row in rows]
Sums(num_workers=int(sys.argv[2])).run(tasks, {"model": MODEL}, out="run")
