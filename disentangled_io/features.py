"""Features in the cache, under a hash of the weights and the pixels."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disentangled_io.base import on_main, rank
from disentangled_io.files import atomic, cache_entry
from disentangled_io.images import ImageFiles
from disentangled_io.splits import Split


class FeatureCache:
    """Maps a split to its N×D features on rank 0's CPU, and to no rows on the others. All ranks help to extract."""

    def __init__(self, encoder: Any, extract: Callable[[Split], Tensor], view: Any, in_memory: bool) -> None:
        """`view` is whatever else the features depend on. With `in_memory`, overlapping splits share their work."""
        self.encoder, self.extract, self.view, self.in_memory = encoder, extract, view, in_memory
        self.features, self.checksums = torch.zeros(0, encoder.dim), np.zeros(0, np.int64)

    def __call__(self, split: Split) -> Tensor:
        if not self.in_memory:
            return self._from_disk(split)
        new = split.take(~np.isin(split.checksums(), self.checksums))
        self.features = torch.cat([self.features, self._from_disk(new)])
        self.checksums = np.concatenate([self.checksums, new.checksums()])
        if rank() > 0:
            return self.features
        order = self.checksums.argsort()
        return self.features[order[np.searchsorted(self.checksums, split.checksums(), sorter=order)]]

    def _from_disk(self, split: Split) -> Tensor:
        no_rows = torch.zeros(0, self.encoder.dim)
        if not split:
            return no_rows
        # The user's code may change while its weights stay, and then so does its output.
        outputs = self.extract(split.sample(2)) if self.encoder.own else no_rows
        name = on_main(lambda: self._name(split, outputs))
        features = _read(name) if rank() == 0 else None
        if on_main(lambda: features is None):
            features = self.extract(split)
            if rank() == 0:
                with cache_entry(name) as path, atomic(path) as file:
                    np.save(file, features.numpy())
        return features if features is not None and rank() == 0 else no_rows

    def _name(self, split: Split, outputs: Tensor) -> str:
        digest = hashlib.sha256(repr((self.encoder.spec, self.view, split.store.shape[1:])).encode())
        for value in (*self.encoder.state_dict().values(), outputs):
            digest.update(value.cpu().numpy().tobytes())
        if isinstance(split.store, ImageFiles):  # their checksums are known, and they can be decoded in other ways
            digest.update(
                repr((split.store.framing, split.store.white, split.store.always_white)).encode()
                + split.checksums().tobytes()
            )
        else:
            for rows in np.array_split(split.rows, len(split) // 256 + 1):
                digest.update(np.ascontiguousarray(split.store[rows]).data)
        return f"features-{digest.hexdigest()[:32]}.npy"


def _read(name: str) -> Tensor | None:
    with cache_entry(name) as path, suppress(OSError, ValueError, EOFError):  # absent or cut short
        return torch.from_numpy(np.load(path, allow_pickle=False))
    return None
