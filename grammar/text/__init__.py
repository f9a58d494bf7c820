"""The regex, choice, EBNF, Lark and token-automaton constraints."""

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import Choice, Dfa, Ebnf, Lark, Regex
from formwork.grammar.protocols import Grammar
from formwork.grammar.text.choice import compile_choice
from formwork.grammar.text.dfa import DfaGrammar
from formwork.grammar.text.ebnf import compile_ebnf
from formwork.grammar.text.lark import compile_lark
from formwork.grammar.text.regex import compile_regex


def build(constraint: Regex | Choice | Ebnf | Lark | Dfa, backends: Backends) -> Grammar:
    match constraint:
        case Regex():
            return compile_regex(constraint, backends)
        case Choice():
            return compile_choice(constraint, backends)
        case Ebnf():
            return compile_ebnf(constraint, backends)
        case Lark():
            return compile_lark(constraint, backends)
        case Dfa():
            return DfaGrammar(constraint, backends)
