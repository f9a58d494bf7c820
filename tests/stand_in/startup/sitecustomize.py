"""Python imports this at start-up, so the engine's process and each rank's get the stand-in too."""

import os
import sys
import traceback

# The grammar's compiler uses no device, and its workers have a limit on their memory.
if "formwork.grammar" not in " ".join(sys.orig_argv):
    try:
        from tests.stand_in.driver import install

        install()
    except Exception:  # Python would go on without the cards, and every GPU test would be skipped.
        traceback.print_exc()
        os._exit(1)
