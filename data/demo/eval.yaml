# Both models are the stand-in: no key, no network, no cost.
cases: cases.jsonl
model: standin/agent
judge-model: standin/judge
# The stand-in's judge passes everything, so the failures are the ones that `number` finds.
check: [number, judge]
min-pass-rate: 0.75
