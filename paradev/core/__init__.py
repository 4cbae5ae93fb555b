"""What every way of running ops shares: tensors, dispatch and interpreters."""
