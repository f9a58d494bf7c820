"""The engine, which turns prompt tokens into reply tokens: scheduler, KV cache, runners, sampler, drafter."""
