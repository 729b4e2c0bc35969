"""Adam's moments in 8 bits: a byte for each, and one int32 of scales for each block. No block crosses a row."""

BLOCK = 256


def count_scales(elements: int, width: int) -> int:
    """For whole rows of `width` elements."""
    return elements // width * -(-width // BLOCK) if width else 0
