r"""The repair of words such as `\frac` or `C:\temp`, which a model copies into JSON without escaping.

JSON reads their first two characters as a control character, so the mask has no objection.
"""

import re

from formwork.engine.values.policy import Replace, Reply, Slip, ValuePolicy
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.protocols import Intervention

_WORD = r"(?<!\\)(?>(?:\\\\)*)(\\[bfnrt][A-Za-z]*+)"
_IN_SOURCE = re.compile(rf'{_WORD}|(?<!\\)(")|\n')
_IN_REPLY = re.compile(_WORD.encode())


class CopiedBackslashes(ValuePolicy):
    """The policy that escapes a backslash which the model copied from the source into a JSON string.

    It applies only where the source has the very same word, letter for letter.
    """

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._words = _literal_words(reply.request.source)
        self._longest = max(map(len, self._words), default=0)
        self._mended: set[int] = set()

    @staticmethod
    def suits(reply: Reply) -> bool:
        return "\\" in reply.request.source

    def held(self, cursor: JsonCursor) -> int:
        text = cursor.text
        start = text.rfind(b"\\", max(len(text) - self._longest, 0))
        return start if start >= 0 and any(w.startswith(text[start:]) for w in self._words) else NOTHING_HELD

    def review(self, cursor: JsonCursor) -> Replace | None:
        reply = self.reply
        text, last, value = reply.text, reply.offsets[-2], reply.steps[-1].value
        # The last token may have closed the string, or opened it.
        end = last if value and value.written else len(text)
        value = value if value and value.written else cursor.value()
        if value is None or value.is_closed or not value.written.startswith(b'"'):
            return None
        string_start = end - len(value.written)
        for found in _IN_REPLY.finditer(text, max(last - self._longest, string_start)):
            word, start = bytes(found[1]), found.start(1)
            # Only the byte after a word shows that it has ended.
            if last <= found.end() < len(text) and word in self._words and start not in self._mended:
                self._mended.add(start)
                mended = Intervention(value.pointer, "rewritten", call=value.call)
                return Replace(start, [b"\\" + word], ("backslash", start), mended, Slip(string_start))
        return None


def _literal_words(source: str) -> set[bytes]:
    r"""Returns the source text's words with a backslash, except escapes inside double quotes.

    Inside, as in code or JSON, `\n`, `\r` and `\t` are escapes there too.
    """
    words, is_quoted = set(), False
    for found in _IN_SOURCE.finditer(source):
        if word := found[1]:
            if len(word) > 2 and not (is_quoted and word[1] in "nrt"):
                words.add(word.encode())
        else:
            is_quoted = bool(found[2]) and not is_quoted
    return words
