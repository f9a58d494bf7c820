"""Reading a file into the text that a person sees in it, for `extract`, `read` and requests."""
