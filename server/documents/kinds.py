"""The kinds of file that can be read. This module loads none of their libraries."""

from typing import Literal

Kind = Literal["text", "html", "eml", "msg", "pdf", "docx", "pptx", "workbook", "image"]

KINDS: dict[str, Kind] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".log", ".json", ".xml"], "text"),
    **dict.fromkeys([".csv", ".tsv", ".jsonl", ".ndjson", ".ics", ".vcf", ".yaml", ".yml"], "text"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".eml", ".mht", ".mhtml"], "eml"),
    ".msg": "msg",
    ".pdf": "pdf",
    ".docx": "docx",
    ".pptx": "pptx",
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"], "image"),
}
"""The kind of file that each extension stands for."""
