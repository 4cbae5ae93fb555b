"""How much a header may hold. Saves keep to the limits too, so what is saved can be loaded."""

from paradev.native import _scans

MAX_TENSORS = 750_000  # More than a header of honest entries has room for.
MAX_PUNCTUATION = 20_000_000


def excess_of(header: bytes) -> str | None:
    """What it has too much of."""
    if header.count(b'"data_offsets"') > MAX_TENSORS:
        return f"more than {MAX_TENSORS} tensors"
    if _scans.count_punctuation(header) > MAX_PUNCTUATION:
        return f"more than {MAX_PUNCTUATION} commas and opening brackets"
    return None
