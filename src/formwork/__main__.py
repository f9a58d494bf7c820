"""`python -m formwork`, which also works in a checkout that is not installed."""

from formwork.server.cli.main import main

if __name__ == "__main__":
    main()
