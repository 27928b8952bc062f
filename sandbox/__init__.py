"""Record, replay, break and score the tools of an LLM agent."""
