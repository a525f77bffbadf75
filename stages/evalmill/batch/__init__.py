"""Model calls made through OpenAI's and Anthropic's batch APIs."""
