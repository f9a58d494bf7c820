"""The policies that may revise the values of a JSON answer, and the driver that applies them.

The guide beneath admits exactly the constraint, so no policy can make a reply invalid.
"""
