"""From documents to checked records: what `formwork extract` and `LLM.extract` share."""
