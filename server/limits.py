"""The stated limits on a request. docs/api.md lists them."""

BODY_BYTES = 48 * 2**20
STRUCTURE_BYTES = 8 * 2**20
"""Of a body without its strings. The rest is room for files and images."""
MESSAGES = 10_000
TOOLS = 512
CHOICES = 128
PROMPTS = 1_024
"""In one request to /v1/completions, each counted `n` times."""
QUESTIONS = 128
OPTIONS = 2_048
"""Of all the questions of one request to /v1/systemone."""
STOP_TOKENS = 1_024
STOP_STRINGS = 64
STOP_CHARACTERS = 1_000
TOP_LOGPROBS = 20
FIELDS = 200
"""In the body, a message or any other object of the API's own. A schema's objects have no such limit."""
CHECKED_TEXTS = 1_000
CHECKED_CHARACTERS = 1_000_000
TOKENIZED_CHARACTERS = 1_000_000
CHARACTERS_PER_TOKEN = 32
"""A prompt with more characters than this for each token of the context is refused without tokenizing."""
QUEUED_JOBS = 512
"""How many large bodies may wait to be read, and how many grammar checks may be under way."""
STALL_SECONDS = 60
"""A client that takes nothing of its stream for this long has left."""
STORED_BYTES = 64 * 2**20
"""What is kept of recent responses."""
