# GSM8K, from github.com/openai/grade-school-math: grade_school_math/data/test.jsonl
#   evalmill run data/configs/gsm8k.yaml path/to/test.jsonl --model PROVIDER/NAME
template: |-
  {input}

  Work it out step by step. End your reply with "The answer is N", where N is the number alone.
# `number` compares the final answer on each side, which in a worked solution follows ####.
check: number
