"""A benchmark written for MASEval 0.5.1. The tests run it as it is, and with only the package's name changed."""

import json
import sqlite3

from maseval import (
    AgentAdapter,
    AgentError,
    Benchmark,
    BenchmarkCallback,
    Environment,
    EnvironmentError,
    Evaluator,
    LLMUser,
    MessageHistory,
    ModelAdapter,
    PriorityTaskQueue,
    StaticPricingCalculator,
    Task,
    TaskProtocol,
    ToolInvocationHistory,
    ToolLLMSimulator,
    TraceableMixin,
    UsageReporter,
    validate_arguments_from_schema,
)
from maseval.core.callbacks import FileResultLogger
from maseval.core.model import ChatResponse


class Scripted(ModelAdapter):
    def __init__(self, name, reply, seed=None):
        super().__init__(seed, StaticPricingCalculator({name: {"input": 0.5, "output": 2}}))
        self.name, self.reply = name, reply

    @property
    def model_id(self):
        return self.name

    def _chat_impl(self, messages, generation_params=None, tools=None, tool_choice=None, **kwargs):
        usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
        return ChatResponse(content=self.reply(messages[-1]["content"]), usage=usage)


class Book(TraceableMixin):
    def __init__(self, database):
        self.database, self.history = database, ToolInvocationHistory()

    def __call__(self, **arguments):
        schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
        validate_arguments_from_schema(arguments, schema, "book")
        if arguments["city"] == "Atlantis":
            raise EnvironmentError("The booking service is down.", component="book")
        self.database.execute("INSERT INTO trips VALUES (:city)", arguments)
        self.history.add_invocation(arguments, "booked", "success")
        return "booked"

    def gather_traces(self):
        return {**super().gather_traces(), "invocations": self.history.to_list()}


class Desk(Environment):
    def setup_state(self, environment_data):
        database = sqlite3.connect(":memory:")
        database.execute("CREATE TABLE trips (city)")
        database.executemany("INSERT INTO trips VALUES (?)", [[city] for city in environment_data["booked"]])
        return {"database": database}

    def create_tools(self):
        return {"book": Book(self.state["database"])}


class Clerk(AgentAdapter):
    def _run_agent(self, query):
        model, book, weather = self.agent
        self.messages = self.messages or MessageHistory()
        self.messages.add_message("user", query)
        city = model.generate(query)
        if city == "Nowhere":
            raise AgentError("There is no such place.", suggestion="Ask again")
        call = {"name": "book", "arguments": json.dumps({"city": city})}
        self.messages.add_tool_call([{"id": city, "type": "function", "function": call}])
        self.messages.add_tool_response(city, book(city=7 if city == "Seven" else city))
        answer = f"{city} is booked, and {weather(city=city)[0]}."
        self.messages.add_message("assistant", answer)
        return answer


class Itinerary(Evaluator):
    def __init__(self, task, environment, user=None):
        self.task, self.environment = task, environment

    def filter_traces(self, traces):
        return traces["environment"]["tools"]["book"]["invocations"]

    def __call__(self, traces, final_answer=None):
        if "wanted" not in self.task.evaluation_data:
            raise KeyError("wanted")
        trips = [city for (city,) in self.environment.state["database"].execute("SELECT city FROM trips")]
        wanted = self.task.evaluation_data["wanted"]
        score = len(set(trips) & set(wanted)) / len(wanted)
        return {"passed": trips == wanted, "score": score, "bookings": len(traces), "answer": final_answer}


class Conduct(Evaluator):
    def __init__(self, task, environment, user=None):
        pass

    def filter_traces(self, traces):
        return traces

    def __call__(self, traces, final_answer=None):
        user = traces["user"]
        return {
            "roles": [message["role"] for message in traces["agents"]["clerk"]["messages"]],
            "user": [user["termination_reason"], user["turns_used"], user["message_count"]],
            "calls": [
                traces["models"]["clerk"]["total_calls"],
                traces["simulators"]["weather"]["total_calls"],
            ],
        }


class TravelDesk(Benchmark):
    def get_model_adapter(self, model_id, **kwargs):
        return self.register("models", model_id, Scripted(model_id, kwargs["reply"], kwargs.get("seed")))

    def setup_environment(self, agent_data, task, seed_generator):
        return Desk(task.environment_data)

    def setup_user(self, agent_data, environment, task, seed_generator):
        lines = iter([*task.user_data.get("then", ()), "Thanks. </DONE>"])
        model = self.get_model_adapter("traveller", reply=lambda _: json.dumps({"text": next(lines)}))
        stopping = {"stop_tokens": ["</done>"], "early_stopping_condition": "All is booked."}
        return LLMUser("traveller", model, {"name": "Ada"}, "A trip", task.query, max_turns=9, **stopping)

    def setup_agents(self, agent_data, environment, task, user, seed_generator):
        seed = seed_generator.child("agents").derive_seed("clerk")
        model = self.get_model_adapter("clerk", reply=lambda said: said.split()[-1], seed=seed)
        sky = agent_data["skies"][seed % 3]
        player = self.get_model_adapter("weather", reply=lambda _: json.dumps({"text": sky, "details": {}}))
        weather = self.register("simulators", "weather", ToolLLMSimulator(player, "weather", "The sky.", {}))
        clerk = Clerk((model, environment.get_tool("book"), weather), "clerk")
        return [clerk], {"clerk": clerk}

    def setup_evaluators(self, environment, task, agents, user, seed_generator):
        return [Itinerary(task, environment), Conduct(task, environment)]

    def run_agents(self, agents, task, environment, query):
        return agents[0].run(query)

    def evaluate(self, evaluators, agents, final_answer, traces):
        return [evaluator(evaluator.filter_traces(traces), final_answer) for evaluator in evaluators]


class Events(BenchmarkCallback):
    def __init__(self):
        self.heard = []

    def on_task_start(self, benchmark, task):
        self.heard.append(f"start {task.id}")

    def on_task_repeat_end(self, benchmark, report):
        self.heard.append(f"{report['status']} {report['task_id']} {report['repeat_idx']}")

    def on_task_end(self, benchmark, task, result):
        self.heard.append(f"end {task.id}")


def trip(name, city, wanted=None, then=(), booked=(), priority=0):
    evaluation = {"wanted": wanted} if wanted else {}
    protocol = TaskProtocol(priority=priority)
    return Task(f"Book {city}", name, {"booked": booked}, {"then": then}, evaluation, protocol=protocol)


tasks = [
    trip("one", "Oslo", ["Oslo"]),
    trip("two", "Oslo", ["Bern", "Oslo", "Riga"], then=["And Riga"], booked=["Bern"], priority=5),
    trip("wrong", "Oslo", ["Oslo", "Riga"]),
    trip("refused", "Nowhere"),
    trip("misused", "Seven"),
    trip("down", "Atlantis"),
    trip("unjudged", "Oslo"),
    Task("Book Oslo", "unset"),
]
events = Events()
callbacks = [events, FileResultLogger("logs", "reports.jsonl")]
benchmark = TravelDesk(callbacks, n_task_repeats=2, max_invocations=6, seed=42, progress_bar=False)
reports = benchmark.run(PriorityTaskQueue(tasks), {"skies": ["it rains", "it snows", "it is clear"]})
with open("logs/reports.jsonl") as file:  # noqa: PTH123
    logged = [json.loads(line)["eval"] for line in file]
outcome = {
    "reports": [[each[key] for key in ("task_id", "repeat_idx", "status", "eval")] for each in reports],
    "errors": [
        [each["error"]["error_type"], each["error"].get("component")] for each in reports if each["error"]
    ],
    "seeds": [each["config"]["seeding"]["seed_generator"]["seeds"] for each in reports if each["eval"]],
    "usage": {
        name: each.to_dict() for name, each in UsageReporter.from_reports(reports).by_component().items()
    },
    "failed": sorted(task.id for task in benchmark.get_failed_tasks()),
    "events": events.heard,
    "logged": logged,
}
print(json.dumps(outcome))
