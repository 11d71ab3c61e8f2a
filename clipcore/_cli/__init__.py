"""The `clipcore` command. `_main` defines its subcommands, and is the place to start reading."""
