"""What a rank knows of failures, how it tells its peers, and the errors that follow."""
