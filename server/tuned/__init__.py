"""Serving the adapters that `formwork tune` writes: their prompt, their short replies, their calibration."""
