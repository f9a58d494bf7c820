"""`formwork tune`: from labelled rows to a tuned folder. Only this package needs the `tune` extra."""
