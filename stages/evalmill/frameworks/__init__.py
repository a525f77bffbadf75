"""Agents built with other frameworks. Decorate a factory that returns a fresh agent, and it is evalmill's."""

from evalmill.frameworks.adapter import Adapter, Endpoint, endpoint

__all__ = [
    "Endpoint",
    "camel",
    "crewai",
    "endpoint",
    "langgraph",
    "llamaindex",
    "openai_agents",
    "pydantic_ai",
    "smolagents",
]

camel = Adapter("camel", "CamelRunner")
crewai = Adapter("crewai", "CrewAIRunner")
langgraph = Adapter("langgraph", "LangGraphRunner")
llamaindex = Adapter("llamaindex", "LlamaIndexRunner")
openai_agents = Adapter("openai_agents", "OpenAIAgentsRunner")
pydantic_ai = Adapter("pydantic_ai", "PydanticAIRunner")
smolagents = Adapter("smolagents", "SmolagentsRunner")
