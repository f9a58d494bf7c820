import subprocess
import sys

import pytest

from formwork.grammar.tools.formats import FORMATS


@pytest.mark.parametrize(
    "name",
    [
        "qwen_3",
        "exaone",
        "llama",
        "deepseek_r1",
        "deepseek_v3_1",
        "qwen_3_coder",
        "glm_4_7",
        "deepseek_v3_2",
        "deepseek_v4",
    ],
)
def test_a_native_format_is_the_one_in_xgrammars_structural_tag(name):
    import xgrammar

    tools = [{"type": "function", "function": {"name": "get", "parameters": {"type": "object"}}}]
    tag = xgrammar.get_model_structural_tag(name, tools, "required", reasoning=False)
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_structural_tag(tag)
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
    form = FORMATS[name]
    assert matcher.accept_string(form.write([("get", '{"a": 1}')] * (1 if form.separator is None else 2)))
    assert matcher.is_terminated()


def test_tools_need_no_torch_to_import():
    program = "import sys; from formwork.grammar.tools import calls, parser; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
