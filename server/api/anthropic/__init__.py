"""Anthropic's wire format: /v1/messages."""
