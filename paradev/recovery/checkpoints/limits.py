"""How much a header may hold. Saves keep to the limits too, so what is saved can be loaded."""

import numpy as np

MAX_TENSORS = 750_000  # More than a header of honest entries has room for.
MAX_PUNCTUATION = 20_000_000

_PIECE_BYTES = 2**22


def excess_of(text: bytes) -> str | None:
    """What JSON `text` has too much of. It is found without parsing, which would take gigabytes."""
    if text.count(b'"data_offsets"') > MAX_TENSORS:
        return f"more than {MAX_TENSORS} tensors"
    if len(text) > MAX_PUNCTUATION and _punctuation(text) > MAX_PUNCTUATION:
        return f"more than {MAX_PUNCTUATION} commas and opening brackets"
    return None


def _punctuation(text: bytes) -> int:
    """Outside strings. It stops counting at the limit."""
    unescaped = np.frombuffer(text.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    count, is_in_string = 0, False
    for start in range(0, len(unescaped), _PIECE_BYTES):
        piece = unescaped[start : start + _PIECE_BYTES]
        inside = np.logical_xor.accumulate(piece == ord('"')) ^ is_in_string
        marks = (piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))
        count, is_in_string = count + int(np.count_nonzero(marks & ~inside)), bool(inside[-1])
        if count > MAX_PUNCTUATION:
            break
    return count
