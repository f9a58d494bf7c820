"""Repairs of a JSON answer's values during generation: the policies, and the driver that applies them.

The grammar still checks every token that is kept, so no repair can make a reply invalid.
"""
