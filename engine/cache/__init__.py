"""Which part of the runner's caches each sequence holds, and which prefixes can be found again."""
