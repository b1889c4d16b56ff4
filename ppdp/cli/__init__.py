"""The `ppdp` command: one small file for each subcommand."""
