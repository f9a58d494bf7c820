"""The `formwork` command. `python -m formwork` also works in a checkout that is not installed."""

import sys


def main() -> None:
    # The commands import modules that only POSIX systems have.
    if sys.platform == "win32":
        sys.exit("Formwork does not run on Windows itself: install and run it in WSL.")
    from formwork.server.cli.main import app

    app()


if __name__ == "__main__":
    main()
