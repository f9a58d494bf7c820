"""Schemathesis sends valid and invalid requests that it makes from the OpenAPI document."""

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from schemathesis import GenerationMode

from formwork.server.service import TRANSLATORS

EXAMPLES = 15


@pytest.fixture(scope="module")
def spec(live_server):
    return schemathesis.openapi.from_url(f"{live_server.url}/openapi.json")


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", [*TRANSLATORS, "/v1/grammar/check", "/tokenize", "/detokenize"])
def test_no_request_gets_a_500(spec, path, mode):
    # Shrinking against a real model takes minutes.
    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(spec[path]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        if path in TRANSLATORS and isinstance(case.body, dict):
            # Short replies keep the run short.
            case.body |= {"max_completion_tokens": 2, "n": 1}
        response = case.call()
        assert response.status_code in (200, 400, 422) and "server_error" not in response.text

    check()
