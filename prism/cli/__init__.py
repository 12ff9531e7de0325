"""The `prism` command: a file for each subcommand."""
