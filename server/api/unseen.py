"""Replaces the images in an agent's conversation that the model can't be shown with notes.

An agent sends its whole history with each request, so one refused image would end its session. The model is
told what was left out instead.
"""

from formwork.server.body import Json
from formwork.server.media.inline import BadImage, InlineImage
from formwork.server.media.limits import IMAGES


def without_unseen_images(messages: list[Json], has_vision: bool) -> tuple[list[Json], int]:
    """Replaces each image that can't be shown with a note.

    Returns the messages and how many were replaced.
    """
    urls = [image["url"] for message in messages for image in message.get("images", ())]
    causes = _causes(urls) if has_vision else ["this model takes only text"] * len(urls)
    remaining = iter(causes)
    shown = []
    for message in messages:
        if images := message.get("images"):
            original, text, start, kept = message["content"], "", 0, []
            for image in images:
                text += original[start : image["offset"]]
                start = image["offset"]
                if cause := next(remaining):
                    text += f"[An image was left out: {cause}.]"
                else:
                    kept.append(image | {"offset": len(text)})
            message = {key: value for key, value in message.items() if key != "images"}
            message |= {"content": text + original[start:]} | ({"images": kept} if kept else {})
        shown.append(message)
    return shown, sum(map(bool, causes))


def _causes(urls: list[str]) -> list[str]:
    """Returns the reason for leaving each image out of the prompt, or "" for one that is shown."""
    # Half of the limit at a time, so that the prompt's start seldom changes and stays cached.
    step = IMAGES // 2
    surplus = -(-max(0, len(urls) - IMAGES) // step) * step
    return ["only the latest images are shown"] * surplus + [_fault(url) for url in urls[surplus:]]


def _fault(url: str) -> str:
    try:
        InlineImage(url, 1, "")
    except BadImage as error:
        return f"it {error.fault}"
    return ""
