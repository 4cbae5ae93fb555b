"""The `paradev` command, and the supervisor behind `paradev run`."""
