"""One small agent for each framework, with the given tools. Imported only where that framework is installed."""

import inspect
import os

PROMPT = "Use the tool."


def smolagents(model, url, key, tools, kind="ToolCallingAgent"):
    import smolagents

    llm = smolagents.OpenAIModel(model, url, key, retry=False, client_kwargs={"max_retries": 0})
    return getattr(smolagents, kind)(_native(tools, smolagents.tool), llm, verbosity_level=-1, max_steps=4)


def langgraph(model, url, key, tools):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(model=model, base_url=url, api_key=key, max_retries=0)
    return create_agent(llm, tools, system_prompt=PROMPT)


def llamaindex(model, url, key, tools):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    able = {"is_chat_model": True, "is_function_calling_model": True}
    llm = OpenAILike(model=model, api_base=url, api_key=key, max_retries=0, **able)
    return FunctionAgent(tools=tools, llm=llm, system_prompt=PROMPT)


def openai_agents(model, url, key, tools):
    from openai import AsyncOpenAI

    from agents import Agent, OpenAIChatCompletionsModel, function_tool

    llm = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url, api_key=key, max_retries=0))
    return Agent("adder", instructions=PROMPT, model=llm, tools=_native(tools, function_tool))


def pydantic_ai(model, url, key, tools):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=url, api_key=key, max_retries=0))
    return Agent(OpenAIChatModel(model, provider=provider), instructions=PROMPT, tools=tools)


def crewai(model, url, key, tools):
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    llm = LLM(f"openai/{model}", base_url=url, api_key=key, max_retries=0)
    adder = Agent(
        role="adder", goal="Add.", backstory=PROMPT, llm=llm, tools=_native(tools, tool), max_retry_limit=0
    )
    idle = Agent(role="idle", goal="Share a model with the adder.", backstory="None.", llm=llm)
    job = Task(description="{history}\n{input}", expected_output="A sentence.", agent=adder)
    return Crew(agents=[adder, idle], tasks=[job])


def camel(model, url, key, tools):
    from camel.agents import ChatAgent
    from camel.models import OpenAICompatibleModel
    from camel.utils import BaseTokenCounter

    class Counter(BaseTokenCounter):
        """CAMEL's own downloads a vocabulary."""

        def count_tokens_from_messages(self, messages):
            return len(str(messages)) // 4

        encode = decode = os.fsencode

    llm = OpenAICompatibleModel(model, api_key=key, url=url, token_counter=Counter(), max_retries=0)
    return ChatAgent(PROMPT, llm, tools=tools, retry_attempts=1)


def _native(tools, convert):
    return [convert(tool) if inspect.isfunction(tool) else tool for tool in tools]
