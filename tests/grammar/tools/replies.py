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
