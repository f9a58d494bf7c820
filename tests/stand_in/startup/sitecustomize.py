"""Python imports this at start-up, so the engine's process and each rank's get the stand-in too."""

import os
import sys
import traceback

# These use no device: importing torch would take them seconds, and the workers have a limit on their memory.
WITHOUT_CARDS = ("formwork.grammar.worker", "formwork bench")

if not any(words in " ".join(sys.orig_argv) for words in WITHOUT_CARDS):
    try:
        from tests.stand_in.driver import install

        install()
    except Exception:  # Python would go on without the cards, and every GPU test would be skipped.
        traceback.print_exc()
        os._exit(1)
