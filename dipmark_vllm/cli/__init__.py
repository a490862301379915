"""The `dipmark` command: one thin module a subcommand."""
