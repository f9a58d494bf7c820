from formwork.grammar.guides.grammar import MatcherGrammar  # noqa: F401
from formwork.grammar.guides.matching import MatcherGuide  # noqa: F401
