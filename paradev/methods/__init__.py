"""The methods by which a `ParallelDevice` communicates, as classes that it inherits."""
