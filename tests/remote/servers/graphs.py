"""Graphs for `langgraph dev`, and chains for LangServe. Their model is whatever OPENAI_BASE_URL serves."""

from typing import TypedDict

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

model = ChatOpenAI(model="gpt-5.4-mini", max_retries=0, stream_usage=True)


@tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


async def think(state):
    said = state["messages"][-1].content
    if said == "Crash":
        raise ValueError("the graph's own bug")
    if said == "Ask a person":
        interrupt("May I?")
    return {"messages": [await model.bind_tools([get_weather]).ainvoke(state["messages"])]}


builder = StateGraph(MessagesState).add_node("think", think).add_node("tools", ToolNode([get_weather]))
agent = (
    builder.add_edge(START, "think")
    .add_conditional_edges("think", tools_condition)
    .add_edge("tools", "think")
    .compile()
)


class Notes(TypedDict):
    topic: str
    answer: str


async def write(state):
    return {"answer": (await model.ainvoke(state["topic"])).content}


writer = StateGraph(Notes).add_node("write", write).add_edge(START, "write").compile()
