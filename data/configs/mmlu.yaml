# MMLU, from github.com/hendrycks/test: one headerless CSV file a subject, in data/test/
#   evalmill run data/configs/mmlu.yaml path/to/data/test --model PROVIDER/NAME
columns: [question, A, B, C, D, answer]
field:
  category: __file__
template: |-
  {question}

  A. {A}
  B. {B}
  C. {C}
  D. {D}

  Choose one option. End your reply with a line "Answer: X", where X is its letter.
check: choice
