"""The subcommands of `paradev`."""
