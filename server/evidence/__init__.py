"""Evidence: for each value of a reply, how sure the model was and where the source has it."""
