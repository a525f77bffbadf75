from fastapi import FastAPI
from graphs import agent, model
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langserve import add_routes
from pydantic import BaseModel


class Conversation(BaseModel):
    messages: list[dict]


def crash(text: str) -> str:
    raise ValueError("the chain's own bug")


prompt = ChatPromptTemplate([MessagesPlaceholder("chat_history", optional=True), ("user", "{topic}")])
text = prompt | model | StrOutputParser()

app = FastAPI()
add_routes(app, text, path="/agent")
add_routes(app, text, path="/hidden", disabled_endpoints=["input_schema"], input_type=dict)
add_routes(app, model, path="/model")
add_routes(app, agent, path="/graph", input_type=Conversation, output_type=dict)
add_routes(app, RunnableParallel(answer=text), path="/fields")
add_routes(app, prompt | model | JsonOutputParser(), path="/json")
add_routes(app, RunnableLambda(crash), path="/crash")


@app.post("/api/chat")
async def chat(body: Conversation):
    """A graph behind one route, as people serve it without the LangGraph server."""
    return await agent.ainvoke({"messages": body.messages})
