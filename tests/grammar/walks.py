"""Drives a guide as the engine does, with a script or chance in the model's place."""

from types import SimpleNamespace

from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import legal_tokens


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def legal(guide, vocabulary):
    mask = vocabulary.empty_mask()
    guide.fill_mask(mask)
    return legal_tokens(mask)


def encode(vocabulary, text):
    return vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


def decode(vocabulary, tokens):
    return b"".join(vocabulary.pieces[t] for t in tokens if t not in vocabulary.stop_tokens).decode()


def generate(guide, vocabulary, choose, limit, coalesce=True):
    """Generates with `choose(tokens, legal)`. Returns the tokens, the count sampled, and if it stopped."""
    tokens, streamed, sampled = [], [], 0
    try:
        while len(tokens) < limit and not (tokens and tokens[-1] in vocabulary.stop_tokens):
            step = guide.forced_run().tokens[: limit - len(tokens)] if coalesce else []
            if not step:
                allowed = legal(guide, vocabulary)
                step = [choose(tokens, allowed) if allowed else None]
                sampled += 1
            for token in step:
                if token is None or not guide.accept(token):
                    del tokens[guide.recover(token) :]
                    break
                tokens.append(token)
            assert tokens[: len(streamed)] == streamed, "settled tokens were taken back"
            streamed = tokens[: max(guide.settled, len(streamed))]
        stopped = tokens[-1] in vocabulary.stop_tokens
        return SimpleNamespace(
            tokens=tokens,
            sampled=sampled,
            stopped=stopped,
            cut_short=guide.cut_short,
            interventions=guide.interventions,
        )
    finally:
        guide.release()


def writing(vocabulary, text):
    """A model that writes `text` in the tokenizer's tokens, and then stops."""
    script = [*encode(vocabulary, text), vocabulary.stop_tokens[0]]

    def choose(tokens, allowed):
        if len(allowed) == 1:
            return allowed[0]
        assert tokens == script[: len(tokens)], f"{[vocabulary.pieces[t] for t in tokens]} left the script"
        assert script[len(tokens)] in allowed
        return script[len(tokens)]

    return choose


def wandering(vocabulary, random):
    """A model that picks at random, half the time among short tokens, so that it gets through structure."""

    def choose(tokens, allowed):
        picks = [allowed[random.randrange(len(allowed))] for _ in range(random.choice((1, 200)))]
        return min(picks, key=lambda token: len(vocabulary.pieces[token]))

    return choose


def meaning(vocabulary, *texts):
    """A model that goes on with the first of `texts` that it can. Otherwise it hurries to an end."""
    scripts = [text.encode() for text in texts]
    index = retokenizer_for(vocabulary).index
    hurried = [*vocabulary.stop_tokens, *(index.of_byte[byte] for byte in b'"}],Z:07')]

    def choose(tokens, allowed):
        written = vocabulary.text_of(tokens)
        rests = [script[len(written) :] for script in scripts if script.startswith(written)]
        wishes = [token for rest in rests for token in index.within(rest)[-1:] or vocabulary.stop_tokens]
        return next((token for token in wishes + hurried if token in allowed), allowed[-1])

    return choose
