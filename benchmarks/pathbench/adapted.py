"""An agent of each framework, as the adapters' tests build it, under evalmill's decorator."""

import framework_agents

from evalmill import frameworks
from pathbench.subjects import add


def __getattr__(name):
    if not hasattr(frameworks, name) or name.startswith("_"):
        raise AttributeError(name)

    def factory(endpoint):
        return getattr(framework_agents, name)("tools-1", endpoint.url, endpoint.key, [add])

    return getattr(frameworks, name)(factory)
