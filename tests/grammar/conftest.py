import pytest

from formwork.grammar.compiler import Compiler


@pytest.fixture(scope="session")
def compiler(vocabulary):
    compiler = Compiler(vocabulary)
    yield compiler
    compiler.close()
