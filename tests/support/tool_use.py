"""Scripting a stand-in model that calls tools."""

import json

from evalmill.standin import Response


def wants(*calls):
    """An assistant message that asks for these (name, arguments) calls."""
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": f"call_{number}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
                },
            }
            for number, (name, arguments) in enumerate(calls)
        ],
    }


def obedient(request):
    """Makes the calls that the user's message lists as JSON, and then answers with their results."""
    messages = request.body["messages"]
    if messages[-1]["role"] != "tool":
        return wants(*json.loads(request.prompt))
    last_ask = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
    return " | ".join(message["content"] for message in messages[last_ask + 1 :])


class DownAfterTools:
    """The obedient model, out of service for any request that holds a tool's result until it is mended."""

    is_down = True

    def __call__(self, request):
        has_result = request.body["messages"][-1]["role"] == "tool"
        return Response(500) if self.is_down and has_result else obedient(request)


def asking(*calls, **fields):
    """A case for the obedient model."""
    return {"input": json.dumps(calls), **fields}


def always(output):
    return True


def traced(run, kind, **columns):
    found = run.to_arrow("traces").to_pylist()
    found.sort(key=lambda row: (row["task_id"], row["repeat"], row["step"]))
    return [row for row in found if row["kind"] == kind and all(row[k] == v for k, v in columns.items())]


def results(run):
    return sorted(run.to_arrow().to_pylist(), key=lambda row: (row["task_id"], row["repeat"]))
