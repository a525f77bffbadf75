"""Inspect AI on the race's work. Arguments: cases file, base URL, concurrency, output folder."""

import os
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import model_graded_fact
from inspect_ai.solver import generate

cases, url, concurrency, out = sys.argv[1:]
config = GenerateConfig(max_connections=int(concurrency))


def model(name):
    if os.environ["RACE_ROUTE"] == "anthropic":
        return get_model(f"anthropic/{name}", base_url=url, api_key="k", config=config)
    return get_model(f"openai-api/local/{name}", base_url=f"{url}/v1", api_key="k", config=config)


dataset = json_dataset(cases, FieldSpec(input="input", target="expected_output"))
task = Task(dataset=dataset, solver=generate(), scorer=model_graded_fact(model=model("judge")))
[log] = eval(
    task, model=model("agent"), log_dir=out, display="none", log_realtime=False, max_samples=int(concurrency)
)
sys.exit(log.status != "success")
