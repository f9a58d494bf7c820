"""From settled tokens to text and events."""
