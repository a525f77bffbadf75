from evalmill import SimulatedUser
from pathbench.subjects import USER_MESSAGES

customer = SimulatedUser("openai/customer", persona="A customer.", max_messages=USER_MESSAGES)
