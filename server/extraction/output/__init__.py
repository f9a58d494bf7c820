"""The files that `formwork extract` writes, and how a rerun keeps what the user changed in them."""
