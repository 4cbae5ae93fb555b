"""The controller's side: it turns ops into instructions, and waits for replies."""
