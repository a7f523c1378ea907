"""The KV cache of a batch whose rows come and go."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    """It writes new tokens into spare room. Hugging Face's layer copies all the earlier ones at each step."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._rooms: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if not self._rooms or self._rooms[0].shape[-2] < end:
            spare = max(_SPARE_TOKENS, end // 4)
            self._rooms = [_with_room(states, end + spare) for states in (self.keys, self.values)]
        for room, states in zip(self._rooms, (key_states, value_states), strict=True):
            room[..., start:end, :] = states
        self.keys, self.values = (room[..., :end, :] for room in self._rooms)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._rooms = []


def _with_room(states: Tensor, tokens: int) -> Tensor:
    room = torch.empty((*states.shape[:-2], tokens, states.shape[-1]), dtype=states.dtype, device=states.device)
    room[..., : states.shape[-2], :] = states
    return room


def holds_only_tokens(cache: Any) -> bool:
    """Whether it has nothing but keys and values, so that its rows can be picked and repeated."""
    plain = (DynamicLayer, DynamicSlidingWindowLayer, _RoomyLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def make_roomy(cache: Any) -> None:
    """Change a cache that holds a prompt, so that each further token is cheap to add."""
    for index, layer in enumerate(cache.layers if type(cache) is DynamicCache else ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _RoomyLayer(layer)
