"""State that outlives the loss of a rank or of a whole job."""
