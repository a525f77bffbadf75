"""Runs the example with no key: `python offline.py [RUN]`.

A script plays every model, so the scores say nothing of any. Its billing office overlooks the 30-day limit,
so that one case fails.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from evalmill.standin import Request, StandIn


def play(request: Request) -> str | dict[str, Any]:
    system, *messages = request.body["messages"]
    if goal := re.search(r"What you want: (.*)", system["content"]):
        return goal[1] if "Which order" in request.prompt else "<END>"
    asked = " ".join(message["content"] for message in messages if message["role"] == "user")
    if not (number := re.search(r"order (\d+)", asked)):
        return "Which order is it about?"
    if messages[-1]["role"] == "user":
        return _call("look_up", order=int(number[1]))
    last_tool = messages[-2]["tool_calls"][0]["function"]["name"]
    if last_tool != "look_up" or request.prompt.startswith("Error"):
        return request.prompt if last_tool in ("look_up", "ask_billing") else "That is done."
    act = _billing if "billing office" in system["content"] else _front_desk
    return act(asked, json.loads(request.prompt))


def _front_desk(asked: str, order: dict[str, Any]) -> str | dict[str, Any]:
    if not (address := re.search(r"sent to (.*)", asked)):
        return _call("ask_billing", request=asked)
    if order["status"] != "processing":
        return "It is too late to change the address."
    return _call("change_address", order=order["number"], address=address[1])


def _billing(asked: str, order: dict[str, Any]) -> str | dict[str, Any]:
    action, needs = ("refund", "delivered") if "refund" in asked else ("cancel", "processing")
    if order["status"] != needs:
        return f"I cannot {action} an order that is {order['status']}."
    return _call(action, order=order["number"])


def _call(name: str, **arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}]}


if __name__ == "__main__":
    config, out = Path(__file__).with_name("eval.yaml"), sys.argv[1:] and ["--out", sys.argv[1]]
    with StandIn(script=play) as provider:
        command = [sys.executable, "-m", "evalmill", "run", str(config), *out]
        sys.exit(subprocess.run(command, env=os.environ | provider.env, check=False).returncode)
