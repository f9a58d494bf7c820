"""The Python API: `formwork.LLM` and `formwork.AsyncLLM`, over the same `Service` as HTTP."""
