from os.path import commonprefix

from formwork.grammar.tools.parser import Arguments, CallParser, CallStart, Content


def parse(constraint, chunks):
    """The content, the calls as names and arguments, and whether the last was cut off."""
    parser = CallParser(constraint)
    content, calls = "", []
    for part in [part for chunk in chunks for part in parser.feed(chunk)] + parser.finish():
        match part:
            case Content(text):
                content += text
            case CallStart(index, name):
                assert index == len(calls)
                calls.append((name, ""))
            case Arguments(index, text):
                calls[index] = (calls[index][0], calls[index][1] + text)
    assert parser.calls == len(calls)
    return content, calls, parser.cut_off


def preferring(vocabulary, *texts):
    """A model that follows the first of `texts` that it still can. Off them, it heads for their end."""
    pieces, texts = vocabulary.pieces, [text.encode() for text in texts]
    ending = commonprefix([text[::-1] for text in texts])[::-1]  # noqa: RUF071 (bytes, not paths)

    def choose(tokens, allowed):
        if vocabulary.stop_tokens[0] in allowed:
            return vocabulary.stop_tokens[0]
        written, legal = (
            b"".join(pieces[token] for token in tokens),
            {pieces[token]: token for token in allowed},
        )
        rests = [text[len(written) :] for text in texts if text.startswith(written)]
        rests += [ending[start:] for start in range(len(ending), -1, -1) if written.endswith(ending[:start])]
        for rest in [*rests, b"x"]:
            if piece := next((rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in legal), None):
                return legal[piece]
        return allowed[0]

    return choose
