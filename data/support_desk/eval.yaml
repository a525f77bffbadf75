cases: cases.jsonl
agent: desk:desk
model: openai/gpt-6-luna
version: "1"
environment: desk:Shop
user:
  model: openai/gpt-6-luna
  max_messages: 6
check: desk:right_outcome
min_pass_rate: 0.8
