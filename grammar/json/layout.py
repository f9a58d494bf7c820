from formwork.grammar.guides.layout import *  # noqa: F403
