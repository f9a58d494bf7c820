"""transformers' `generate` with xgrammar's logits processor."""

import json
import time

import torch
import xgrammar
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.gpu.workload import MAX_DOCUMENT_TOKENS, Plan, count_valid, random_prompts


def baseline_documents_a_second(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, plan: Plan, batch: int
) -> float:
    """Measures transformers' valid documents a second, in the best round after one to warm up."""
    stop = tokenizer.eos_token_id
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=plan.vocab_size, stop_token_ids=stop)
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(
        json.dumps(plan.schema), any_whitespace=False, separators=(",", ":")
    )

    def run() -> float:
        prompts = torch.tensor(random_prompts(plan, batch, plan.prompt_tokens), device=model.device)
        started = time.perf_counter()
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=[LogitsProcessor(grammar)],
            do_sample=True,
            top_k=0,
            max_new_tokens=MAX_DOCUMENT_TOKENS,
            eos_token_id=stop,
            pad_token_id=stop,
        )
        texts = tokenizer.batch_decode(output[:, plan.prompt_tokens :].tolist(), skip_special_tokens=True)
        seconds = time.perf_counter() - started
        return count_valid(plan, texts) / seconds

    run()
    return max(run() for _ in range(plan.rounds))
