"""A worker's side: it runs the instructions of a controller on a rank."""
