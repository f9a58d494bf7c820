"""`formwork batch`: runs a file in OpenAI's Batch format with no server, and resumes after a stop."""
