# BIG-Bench-Hard, from github.com/suzgunmirac/BIG-Bench-Hard: one JSON file a task, in bbh/
#   evalmill run data/configs/bbh.yaml path/to/bbh --model PROVIDER/NAME
# With --agent recorded instead of --model, it scores the outputs published there.
field:
  category: __file__
template: |-
  {input}

  Think step by step. End your reply with "So the answer is X.", with no formatting. If the options have
  letters, X is the letter in brackets, such as (A).
# The text after the last "the answer is", less one final full stop.
extract: '(?s)\A.*the answer is\s*(.*?)\.?\s*\Z'
check: exact
