"""The wiring of the four stages, and the life of one invocation."""
