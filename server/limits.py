"""The stated limits on a request. docs/api.md lists them."""

BODY_BYTES = 48 * 2**20
STRUCTURE_BYTES = 8 * 2**20
"""The most bytes that a request's body may have outside its strings."""
CONTAINERS = 1_000_000
"""The most arrays and objects in a request's body."""
MESSAGES = 10_000
TOOLS = 512
CHOICES = 128
PROMPTS = 1_024
"""The most prompts in one request to /v1/completions, each counted `n` times."""
QUESTIONS = 128
OPTIONS = 2_048
"""The most options, over all questions, in one request to /v1/systemone."""
STOP_TOKENS = 1_024
STOP_STRINGS = 64
STOP_CHARACTERS = 1_000
TOP_LOGPROBS = 20
FIELDS = 200
"""The most members of a request's body, a message or another API object. A schema has no such limit."""
CHECKED_TEXTS = 1_000
CHECKED_CHARACTERS = 1_000_000
TOKENIZED_CHARACTERS = 1_000_000
CHARACTERS_PER_TOKEN = 32
"""The most characters of a prompt for each token of the context. More are refused untokenized."""
QUEUED_JOBS = 512
"""The most jobs that may wait for one worker thread, such as large bodies to parse or grammars to check."""
STALL_SECONDS = 60
"""A client that reads nothing from its stream for this many seconds counts as disconnected."""
STORED_BYTES = 64 * 2**20
"""The capacity of the store of recent responses, in bytes."""
