"""Finds the words in a picture, with RapidOCR from the `ocr` extra. Its wheel holds its models."""

import math
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from formwork.server.documents.layout import Word

ADVICE = "Install OCR with `pip install '.[ocr]'` in Formwork's folder, or use a model that takes images."
SIDE = 2000
"""The most pixels on the longer side of a picture that OCR reads."""
_DETECTION_SIDE = 1280
"""The size in pixels at which OCR finds lines of text. They are then read at the full size."""
_SURE = 0.85
"""The lowest OCR score of a reliable reading. Text that is upside down or in an unknown script gets less."""


@dataclass(frozen=True)
class Recognized:
    words: list[Word]
    """The words that OCR found, in the upright picture's pixels.

    Their boxes refer to the picture as given.
    """
    is_legible: bool


@dataclass(frozen=True)
class _Line:
    text: str
    score: float
    corners: np.ndarray
    """The corners of a line of text, clockwise from the top left, in pixels."""


def is_installed() -> bool:
    return all(find_spec(name) for name in ("rapidocr", "onnxruntime"))


@cache
def _engine() -> Any:
    import cv2
    from rapidocr import RapidOCR

    # OpenCV would start a thread for each core, whose reserved memory counts against the worker's limit.
    cv2.setNumThreads(1)
    threads = min(4, max(1, (os.cpu_count() or 1) // 2))
    return RapidOCR(
        params={
            "Global.log_level": "critical",
            "EngineConfig.onnxruntime.intra_op_num_threads": threads,
            "Det.limit_side_len": 32,
            # A batch is padded to its longest line.
            "Rec.rec_batch_num": 1,
        }
    )


def recognize(picture: Image.Image) -> Recognized:
    """Finds the words in an RGB picture by OCR, whichever of the four ways up it lies."""
    picture = picture.copy()
    picture.thumbnail((SIDE, SIDE))
    pixels = np.asarray(picture)[:, :, ::-1]
    corners = _detect(pixels)
    sides = np.linalg.norm(corners[:, 1:3] - corners[:, 0:2], axis=2)
    best: tuple[float, int, list[_Line]] = (-1.0, 0, [])
    for turns in (1, 3) if sides[:, 1].sum() > sides[:, 0].sum() else (0, 2):
        turned = np.ascontiguousarray(np.rot90(pixels, turns))
        lines = _read(turned, _detect(turned) if turns else corners)
        best = max(best, (_score(lines), turns, lines), key=lambda attempt: attempt[0])
        if best[0] >= _SURE:
            break
    score, turns, lines = best
    return Recognized(_words(lines, turns, np.rot90(pixels, turns).shape[1::-1]), score >= _SURE)


def _detect(pixels: np.ndarray) -> np.ndarray:
    """Finds the lines of text in a picture, and returns the corners of each."""
    small = Image.fromarray(pixels)
    small.thumbnail((_DETECTION_SIDE, _DETECTION_SIDE), Image.Resampling.BILINEAR)
    found = _engine()(np.asarray(small), use_det=True, use_cls=False, use_rec=False)
    boxes = getattr(found, "boxes", None)
    return np.zeros((0, 4, 2)) if boxes is None else np.asarray(boxes) * (pixels.shape[1] / small.width)


def _read(pixels: np.ndarray, corners: np.ndarray) -> list[_Line]:
    picture, lines = Image.fromarray(pixels), []
    for quad in corners:
        size = [max(1, round(math.dist(quad[0], quad[corner]))) for corner in (1, 3)]
        source = quad[[0, 3, 2, 1]].flatten().tolist()
        strip = picture.transform((size[0], size[1]), Image.Transform.QUAD, source, Image.Resampling.BICUBIC)
        # A margin note that runs along the page's side.
        if size[1] > 4 * size[0]:
            strip = strip.transpose(Image.Transpose.ROTATE_90)
        read = _engine().recognize_txt([np.asarray(strip)])
        lines.append(_Line(read.txts[0].strip(), float(read.scores[0]), quad))
    return lines


def _score(lines: list[_Line]) -> float:
    """Returns the mean OCR score of some lines, weighted by their length. An unread line scores 0."""
    lengths = [math.dist(*line.corners[:2]) for line in lines]
    return float(np.average([line.score for line in lines], weights=lengths)) if any(lengths) else 1.0


def _words(lines: list[_Line], turns: int, size: tuple[int, ...]) -> list[Word]:
    """Splits OCR's lines into words, each with a share of its line's box by its number of characters."""
    # A scan lies a little askew. Its longer lines say by how much.
    edges = sorted((line.corners[1] - line.corners[0] for line in lines), key=lambda edge: -edge[0])
    skew = median([math.atan2(y, x) for x, y in edges[: len(edges) // 3 + 1]] or [0.0])
    straight = np.array([[math.cos(skew), -math.sin(skew)], [math.sin(skew), math.cos(skew)]])
    words = []
    for line in lines:
        top_left, top_right, bottom_right, bottom_left = line.corners
        height = min(math.dist(top_left, bottom_left), 4 * math.dist(top_left, top_right))
        middle = float((line.corners @ straight)[:, 1].mean())
        for match in re.finditer(r"\S+", line.text):
            shares = np.array(match.span())[:, None] / len(line.text)
            edges_of_word = [(top_left, top_right), (bottom_left, bottom_right)]
            corners = np.concatenate([start + shares * (end - start) for start, end in edges_of_word])
            across = (corners @ straight)[:, 0]
            shown = np.clip(corners / size, 0, 1)
            for _ in range(turns):
                shown = np.stack([1 - shown[:, 1], shown[:, 0]], axis=1)
            (left, top), (right, bottom) = shown.min(axis=0).tolist(), shown.max(axis=0).tolist()
            # The detector's boxes have a margin, so the type is smaller than they are high.
            em = max(1.0, 0.8 * height)
            place = float(across[::2].mean()), float(across[1::2].mean()), middle + 0.3 * em
            words.append(
                Word(
                    match[0],
                    *place,
                    em,
                    (left, top, right, bottom),
                    apart=not match.start(),
                    direction=-90 * turns % 360,
                )
            )
    return words
