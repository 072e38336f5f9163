"""What a trainer needs in order to replay a draw: its sampling mask, and the experts behind it.

Both are far larger than the token itself, so a `Token` keeps them packed until a reply is written.
"""

import io
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from pulse_p2p.errors import BadInput

MAX_MASK_IDS = 1 << 25  # in one reply, which is then about 200 MB of JSON
_PER_TOKEN_NAMES = "num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k"
_COUNT_NAMES = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"

_Gap = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_decode_gaps = msgspec.msgpack.Decoder(list[_Gap]).decode


def pack_mask(ids: NDArray[np.int64]) -> bytes:
    """Rising ids, as the gaps between them. A gap takes one to three bytes."""
    return msgspec.msgpack.encode(np.diff(ids, prepend=-1).tolist())


def unpack_mask(mask: bytes) -> list[int]:
    try:
        return list(accumulate(_decode_gaps(mask), initial=-1))[1:]
    except msgspec.DecodeError:
        raise BadInput("its reply has a sampling mask that is missing or malformed") from None


class Mixture(msgspec.Struct, frozen=True, array_like=True):
    """A model sends each token through `per_token` of `count` experts, in each routed layer."""

    layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]  # the dense ones too
    per_token: Annotated[int, msgspec.Meta(ge=1, le=64)]
    count: Annotated[int, msgspec.Meta(ge=2, le=1 << 15)]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        """None if the config of a text model is not that of a mixture."""
        named = [("num_hidden_layers",), _PER_TOKEN_NAMES, _COUNT_NAMES]
        stated = [next(filter(None, map(config.get, names)), None) for names in named]
        try:
            return msgspec.convert(stated, cls)
        except msgspec.ValidationError:
            return None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("u1" if self.count <= 256 else "<i2")

    @property
    def row_bytes(self) -> int:
        return self.layers * self.per_token * self.dtype.itemsize


class Experts(msgspec.Struct, array_like=True):
    """The experts that read some consecutive tokens. As in vLLM, a dense layer has zeros."""

    mixture: Mixture
    ids: bytes

    @property
    def rows(self) -> NDArray[Any]:
        """An array of tokens by layers by experts."""
        layers, per_token = self.mixture.layers, self.mixture.per_token
        return np.frombuffer(self.ids, self.mixture.dtype).reshape(-1, layers, per_token)


def as_npy(rows: NDArray[Any]) -> bytes:
    """vLLM's encoding. JSON then spells the bytes in base64."""
    np.save(file := io.BytesIO(), rows, allow_pickle=False)
    return file.getvalue()


def as_packed(rows: NDArray[Any], start: int) -> dict[str, Any]:
    """prime-rl's and SkyRL's encoding. One wants `data` first, and the other the smallest type."""
    rows = rows.astype("u1" if rows.max() < 256 else "<i2", copy=False)
    return {"data": rows.tobytes(), "shape": rows.shape, "start": start, "dtype": rows.dtype.name}


def as_int32(arrays: Sequence[NDArray[Any] | list[int]]) -> bytes:
    """SGLang's encoding, which has no shape."""
    return b"".join(np.asarray(each, "<i4").tobytes() for each in arrays)
