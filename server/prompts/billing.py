"""The line of billing data with which Claude Code starts its system prompt.

It is meant for Anthropic's servers and not for a model. It changes between requests, so it would keep all
that follows it out of the prefix cache. Proxies pass it on to the other APIs too.
"""

import re

from formwork.server.body import Json

BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: ?\w{1,64}=[^;\s]{0,256};)+\n*")


def without_billing_header(messages: list[Json]) -> list[Json]:
    kept = []
    for message in messages:
        if message["role"] == "system" and "images" not in message:
            text, found = BILLING_HEADER.subn("", message["content"])
            if found and not text:
                continue
            message = message | {"content": text}
        kept.append(message)
    return kept
