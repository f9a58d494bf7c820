"""Strict parsers for numbers and dates as people write them.

Each gives every reading of a whole text, or none: a character that it can't account for is never skipped.
"""
