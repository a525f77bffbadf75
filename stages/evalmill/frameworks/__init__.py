"""Agents built with other frameworks. Decorate a factory that returns a fresh agent, and it is evalmill's."""

from evalmill.frameworks.agent import FrameworkDecorator, endpoint
from evalmill.frameworks.endpoints import Endpoint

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

camel = FrameworkDecorator("camel", "CamelRunner")
crewai = FrameworkDecorator("crewai", "CrewAIRunner")
langgraph = FrameworkDecorator("langgraph", "LangGraphRunner")
llamaindex = FrameworkDecorator("llamaindex", "LlamaIndexRunner")
openai_agents = FrameworkDecorator("openai_agents", "OpenAIAgentsRunner")
pydantic_ai = FrameworkDecorator("pydantic_ai", "PydanticAIRunner")
smolagents = FrameworkDecorator("smolagents", "SmolagentsRunner")
