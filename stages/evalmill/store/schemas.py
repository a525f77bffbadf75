"""The fixed schemas of the tables that users read."""

import pyarrow as pa

KEYS = [("variant", pa.string()), ("task_id", pa.string()), ("repeat", pa.int32())]
KEY_COLUMNS = [name for name, _ in KEYS]
REPETITIVE = [
    "variant",
    "status",
    "category",
    "error_stage",
    "error_kind",
    "finish_reason",
    "kind",
    "role",
    "name",
]

_USAGE = [
    ("input_tokens", pa.int64()),
    ("output_tokens", pa.int64()),
    ("cached_tokens", pa.int64()),
    ("reasoning_tokens", pa.int64()),
    ("cost_usd", pa.float64()),
]

_SCORE = pa.struct(
    [
        ("name", pa.string()),
        ("score", pa.float64()),
        ("passed", pa.bool_()),
        ("reason", pa.string()),
        ("metrics", pa.string()),  # JSON text
    ]
)

RESULTS = pa.schema(
    [
        *KEYS,
        ("status", pa.string()),
        ("score", pa.float64()),
        ("input", pa.string()),  # JSON text where it is a list of messages
        ("expected", pa.string()),  # JSON text where several answers are accepted
        ("output", pa.string()),
        ("category", pa.string()),
        ("metadata", pa.string()),  # JSON text
        ("scores", pa.list_(_SCORE)),
        ("error_stage", pa.string()),
        ("error_kind", pa.string()),
        ("error_message", pa.string()),
        ("finish_reason", pa.string()),
        ("latency_s", pa.float64()),
        ("attempts", pa.int32()),
        *_USAGE,
        ("judge_cost_usd", pa.float64()),
        ("started_at", pa.timestamp("us", tz="UTC")),
    ]
)

TRACES = pa.schema(
    [
        *KEYS,
        ("step", pa.int32()),  # The order within the task: messages, tool calls, model calls, then state
        ("kind", pa.string()),  # message, tool_call, model_call or state
        ("role", pa.string()),  # A message's chat role; for a model call agent, judge, user or tool
        ("agent", pa.string()),
        ("name", pa.string()),  # The tool's or the model's
        ("content", pa.string()),  # A message's text, a tool's result, a judge's reply, or the state as JSON
        ("arguments", pa.string()),  # JSON text: a tool call's arguments, or the calls a message asks for
        ("tool_call_id", pa.string()),
        ("error", pa.string()),
        ("finish_reason", pa.string()),
        ("latency_s", pa.float64()),
        ("first_token_s", pa.float64()),
        ("attempts", pa.int32()),
        *_USAGE,
    ]
)
