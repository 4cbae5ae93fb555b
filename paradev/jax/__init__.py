"""What paradev knows of JAX. It offers no names, and loads only once a script has imported JAX."""
