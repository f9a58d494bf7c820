"""Forced runs, stop strings, thinking and value checks, as one request sees them."""

import json
import math

import pytest
from scipy.special import log_softmax

from formwork.engine.errors import InvalidRequest
from formwork.engine.thinking import Thinking
from formwork.grammar.constraints import Choice, JsonSchema, Regex
from tests.engine.requests import ANN, PERSON, ask, assert_nothing_held, record
from tests.engine.scripted import ScriptedRunner, babbles, encode, generate, says, scripted_engine

THINKING = Thinking("</think>")


async def reply(text, **fields):
    async with scripted_engine(says(text), speculate=False) as engine:
        result = await generate(engine, ask(**fields))
        assert_nothing_held(engine)
        return result


async def test_forced_runs_save_passes_and_keep_the_tokenizers_own_tokens():
    forced, plain = await reply(ANN, constraint=PERSON), await reply(ANN, constraint=PERSON, coalesce=False)
    assert forced.ids == plain.ids == encode(ANN)
    assert plain.usage.forced_tokens == 0
    assert forced.usage.forced_tokens >= 8
    assert forced.usage.forward_passes == plain.usage.forward_passes - forced.usage.forced_tokens


async def test_a_wholly_forced_reply_needs_no_pass():
    result = await reply("", constraint=Choice(("the only answer",)))
    assert (result.text, result.reason, result.usage.forward_passes) == ("the only answer", "stop", 0)


@pytest.mark.parametrize("limit", range(1, 8))
async def test_a_forced_run_respects_the_token_limit(limit):
    result = await reply(ANN, constraint=PERSON, max_tokens=limit)
    assert (result.ids, result.reason) == (encode(ANN)[:limit], "length")


async def test_forced_tokens_get_the_logprobs_that_sampling_would_give_them():
    forced = await reply(ANN, constraint=PERSON, logprobs=2)
    plain = await reply(ANN, constraint=PERSON, logprobs=2, coalesce=False)
    assert forced.usage.forward_passes < plain.usage.forward_passes
    assert [token.logprobs for token in forced.tokens] == [token.logprobs for token in plain.tokens]
    assert b"".join(token.piece for token in forced.tokens) == ANN.encode()


async def test_an_unlikely_forced_token_gets_its_true_logprob():
    first = (await reply("", constraint=Choice(("the only answer",)), logprobs=5)).tokens[0]
    assert first.origin == "forced"
    assert first.logprobs.chosen == pytest.approx(-math.log(len(first.logprobs.top)))
    assert len(first.logprobs.top) > 1


async def test_min_tokens_holds_the_end_back_unless_only_the_end_is_legal():
    assert (await reply("Hi", min_tokens=5, max_tokens=9)).usage.completion_tokens == 6
    assert (await reply("1", constraint=Regex("[0-9]+"), min_tokens=4)).text == "1000"
    result = await reply(ANN, constraint=PERSON, min_tokens=100, coalesce=False)
    assert (result.text, result.reason) == (ANN, "stop")


async def test_a_stop_string_may_span_tokens():
    result = await reply("one two three four", stop=("wo thr",))
    assert (result.text, result.reason) == ("one t", "stop")


async def test_a_stop_string_ends_a_constrained_reply_only_after_a_complete_text():
    assert (await reply(ANN, constraint=PERSON, stop=(",", "}"))).text == ANN
    assert (await reply("ab-cd-ef", constraint=Regex("[a-z-]{4,}"), stop=("-",))).text == "ab-cd"


async def test_a_character_split_over_tokens_streams_whole():
    result = await reply("a😀晴b")
    assert [delta.text for delta in result.deltas if delta.text] == list("a😀晴b")


async def test_thinking_is_free_and_the_constraint_starts_at_its_end():
    result = await reply(
        f"Well, STOP and think</think>{ANN}", constraint=PERSON, thinking=THINKING, stop=("STOP",)
    )
    assert (result.reasoning, json.loads(result.text)) == ("Well, STOP and think", json.loads(ANN))
    assert all(token.origin == "sampled" for token in result.tokens[: result.usage.reasoning_tokens - 3])


async def test_a_token_that_runs_past_the_end_of_the_thinking_loses_nothing():
    free = await reply("Hm</think><b>Yes", thinking=THINKING)
    assert (free.reasoning, free.text) == ("Hm", "<b>Yes")
    constrained = await reply("Hm</think><b>Yes", thinking=THINKING, constraint=Choice(("yes",)))
    assert (constrained.reasoning, constrained.text) == ("Hm<", "yes")


async def test_blank_lines_after_thinking_are_in_neither_channel():
    result = await reply("Hm</think>\n\nYes, it is.", thinking=THINKING)
    assert (result.reasoning, result.text) == ("Hm", "Yes, it is.")


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "one two"), (None, "one two three")])
async def test_a_budget_or_a_stop_token_ends_the_thinking_and_the_answer_follows(budget, thought):
    result = await reply("one two three", constraint=Choice(("yes",)), thinking=Thinking("</think>", budget))
    assert (result.reasoning, result.text, result.reason) == (thought, "yes", "stop")


async def test_a_failed_value_check_is_rolled_back_unseen():
    constraint = record(
        code={"type": "string", "maxLength": 12, "not": {"pattern": "(?=bad)"}}, n={"type": "integer"}
    )
    async with scripted_engine(says('{"code": "a bad one", "n": 1}')) as engine:
        result = await generate(engine, ask(constraint=constraint))
        assert engine.totals.grammar_retries > 0
    assert result.reason == "stop"
    assert "bad" not in json.loads(result.text)["code"]


async def test_closing_on_length_gives_a_valid_document_and_says_length():
    constraint = JsonSchema('{"type": "array", "items": {"type": "string"}}')
    result = await reply(
        json.dumps(["a long item"] * 30), constraint=constraint, max_tokens=20, close_on_length=True
    )
    assert result.reason == "length"
    assert result.usage.completion_tokens <= 20
    assert json.loads(result.text)[0] == "a long item"


async def test_a_stop_token_ends_a_reply_but_not_an_incomplete_document():
    (three,), (comma,) = encode(" three"), encode('",')
    result = await reply("one two three four", stop_tokens=frozenset([three]))
    assert (result.text, result.reason) == ("one two", "stop")
    assert (await reply(ANN, constraint=PERSON, stop_tokens=frozenset([comma]))).text == ANN


async def test_ignoring_the_end_runs_to_the_limit():
    result = await reply("Hi", ignore_eos=True, max_tokens=6)
    assert (result.reason, result.usage.completion_tokens) == ("length", 6)
    with pytest.raises(InvalidRequest, match="constrained"):
        await reply(ANN, ignore_eos=True, constraint=PERSON)


async def test_a_constraint_holds_for_a_given_start_and_the_rest_together():
    start = '{"full_name": "Ann'
    request = ask(constraint=PERSON, written=start, stop=("}",))
    request.prompt.extend(encode(start))
    async with scripted_engine(says(ANN)) as engine:
        result = await generate(engine, request)
        assert (start + result.text, result.reason) == (ANN, "stop")
        for written in ("Sure!", '{"full_name": "Ann", "age_in_years": "3'):
            with pytest.raises(InvalidRequest, match="not the start of a valid reply"):
                await engine.submit(ask(constraint=PERSON, written=written))
        assert_nothing_held(engine)


@pytest.mark.parametrize("shape", [{}, {"step_tokens": 5}, {"max_logit_rows": 3}], ids=str)
@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_a_prompt_is_scored_whatever_the_cache_holds(shape, max_tokens):
    script = babbles([" one", " two", " three"])
    request = ask(
        " one two three" * 6, score_from=9, max_tokens=max_tokens, min_tokens=max_tokens, logprobs=2
    )
    prompt = request.prompt
    expected = [log_softmax(script(prompt[:index]))[prompt[index]] for index in range(9, len(prompt))]
    async with scripted_engine(ScriptedRunner(script, **shape)) as engine:
        results = [await generate(engine, request) for _ in range(2)]
        assert_nothing_held(engine)
    assert [result.usage.cached_tokens for result in results] == [0, 8]
    for result in results:
        assert [each.chosen for each in result.finish.prompt_logprobs] == pytest.approx(expected, abs=1e-4)
        assert result.usage.completion_tokens == max_tokens
