"""OpenAI's wire formats: Chat Completions, Completions and Responses."""
