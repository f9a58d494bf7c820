"""The `formwork` command line, with one module for each subcommand."""
