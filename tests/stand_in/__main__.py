"""`python -m tests.stand_in MODULE [ARGUMENT]...` runs a module on the stand-in."""

import os
import sys

from tests.stand_in import environment

os.execve(sys.executable, [sys.executable, "-m", *sys.argv[1:]], environment())
