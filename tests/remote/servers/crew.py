"""A crew behind /crew, which returns its CrewOutput as it is."""

import os

from crewai import LLM, Agent, Crew, Task
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


def make_crew():
    llm = LLM(model="openai/gpt-5.4-mini", base_url=os.environ["OPENAI_BASE_URL"])
    solver = Agent(role="Solver", goal="Answer questions", backstory="Careful.", llm=llm)
    return Crew(
        agents=[solver], tasks=[Task(description="{query}", expected_output="An answer", agent=solver)]
    )


async def kick_off(request):
    output = await make_crew().kickoff_async(inputs=(await request.json())["inputs"])
    return JSONResponse({"result": output.model_dump(mode="json")})


app = Starlette(routes=[Route("/crew", kick_off, methods=["POST"])])
