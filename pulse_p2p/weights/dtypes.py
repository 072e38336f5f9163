"""The element types of safetensors, as far as their bit layout matters to a patch."""

from typing import NamedTuple


class Dtype(NamedTuple):
    """A block is coded as little-endian unsigned words of `word_bytes`.

    With `exponent_bits` set, a word is a float: sign, exponent, then mantissa in the low bits.
    Types that pack several elements into a byte are coded as plain bytes.
    """

    name: str
    element_bits: int
    word_bytes: int
    exponent_bits: int = 0


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("BOOL", 8, 1),
        Dtype("F4", 4, 1),
        Dtype("F6_E2M3", 6, 1),
        Dtype("F6_E3M2", 6, 1),
        Dtype("U8", 8, 1),
        Dtype("I8", 8, 1),
        Dtype("F8_E8M0", 8, 1),
        Dtype("F8_E4M3", 8, 1, 4),
        Dtype("F8_E4M3FNUZ", 8, 1, 4),
        Dtype("F8_E5M2", 8, 1, 5),
        Dtype("F8_E5M2FNUZ", 8, 1, 5),
        Dtype("U16", 16, 2),
        Dtype("I16", 16, 2),
        Dtype("F16", 16, 2, 5),
        Dtype("BF16", 16, 2, 8),
        Dtype("U32", 32, 4),
        Dtype("I32", 32, 4),
        Dtype("F32", 32, 4, 8),
        Dtype("C64", 64, 4, 8),
        Dtype("U64", 64, 8),
        Dtype("I64", 64, 8),
        Dtype("F64", 64, 8, 11),
    )
}
