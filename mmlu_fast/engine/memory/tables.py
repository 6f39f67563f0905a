"""An embedding of which only the rows in use are on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from mmlu_fast.engine.memory.skeleton import SkeletonLoader
from mmlu_fast.kernels.backends import upload


class StreamedTable:
    def __init__(self, module: nn.Embedding, name: str, loader: SkeletonLoader, *, on_demand: bool) -> None:
        """Takes over the module. One that is used between layers, as a decoder's is, reads its rows `on_demand`."""
        self._name, self._loader, self._own_forward, self._on_demand = name, loader, module.forward, on_demand
        self._weight, self._dtype = loader.specs[name].sources[0].weight, loader.specs[name].dtype
        self.row_bytes = self._weight.nbytes // self._weight.shape[0] + self._weight.shape[1] * self._dtype.itemsize
        self._held: tuple[Tensor, Tensor] | None = None  # some token ids, ascending, and their rows
        self._asked: list[int] = []
        # A model may embed these in place of tokens that a table lacks.
        self._stand_ins = np.array([0, module.padding_idx or 0]) % module.num_embeddings
        module.padding_idx = None
        vars(module)["forward"] = self._forward

    @contextmanager
    def rows_of(self, tokens: np.ndarray) -> Iterator[None]:
        try:
            if not self._on_demand:
                self._hold(np.union1d(tokens[tokens < self._weight.shape[0]], self._stand_ins))
            yield
        finally:
            self._held, self._asked = None, []

    def _hold(self, rows: np.ndarray) -> None:
        rows, self._held = rows.astype(np.int64), None
        self._held = (
            upload(rows, self._loader.reader.device),
            self._loader.reader.gather(self._weight, self._dtype, rows),
        )

    def _forward(self, tokens: Tensor) -> Tensor:
        """A row that is not held is NaN. Outside `rows_of` none is: what follows the layers has no use for them."""
        if self._on_demand and (asked := np.unique(tokens.tolist()).tolist()) != self._asked:
            self._hold(np.array(asked))
            self._asked = asked
        blank = self._loader.blanks[self._name]
        rows, weight = self._held or (tokens.new_zeros(1), blank[:1].contiguous())
        places = torch.searchsorted(rows, tokens.contiguous()).clamp_(max=len(rows) - 1)
        try:
            self._loader.install({self._name: weight})
            return self._own_forward(places).masked_fill_((rows[places] != tokens)[..., None], torch.nan)
        finally:
            self._loader.install({self._name: blank})
