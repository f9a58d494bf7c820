"""`formwork bench`: measures any OpenAI-compatible server. Nothing here imports torch."""
