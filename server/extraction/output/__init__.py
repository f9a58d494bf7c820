"""The output files of `formwork extract`, and how a rerun keeps the user's edits to them."""
