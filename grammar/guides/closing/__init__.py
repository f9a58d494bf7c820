"""Ending a document validly within a token limit."""

from formwork.grammar.guides.closing.guide import ClosingGuide, FindEnding
from formwork.grammar.guides.closing.search import search_ending

__all__ = ["ClosingGuide", "FindEnding", "search_ending"]
