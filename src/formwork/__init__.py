"""Structured output from open models."""
