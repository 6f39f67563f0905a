"""How a model applies its rotary tables. The self-check finds out by trying each way."""

from typing import NamedTuple, get_args

from torch import Tensor

from mmlu_fast.engine.layers.split import BlockCall
from mmlu_fast.kernels.rotary import HeadNorm, Pairing, rotary_


class RotaryTables(NamedTuple):
    cos: Tensor  # [tokens, columns]
    sin: Tensor


class Rope(NamedTuple):
    pairing: Pairing
    half_tables: bool  # a column for each pair of values, and not for each value

    def rotate_(self, heads: Tensor, tables: RotaryTables, *, norm: HeadNorm | None = None) -> Tensor:
        """[tokens, heads, head size], in place."""
        return rotary_(heads, *tables, pairing=self.pairing, half_tables=self.half_tables, norm=norm)


def rotary_tables(call: BlockCall) -> RotaryTables | None:
    """Those that a block is given: cosines and sines, or one table of complex numbers, as DeepSeek-V2 has."""
    given = call.kwargs.get("position_embeddings")
    if isinstance(given, Tensor) and given.is_complex() and given.ndim == 3:
        return RotaryTables(cos=given[0].real, sin=given[0].imag)
    if isinstance(given, tuple | list) and [getattr(table, "ndim", None) for table in given] == [3, 3]:
        return RotaryTables(cos=given[0][0], sin=given[1][0])
    return None


def possible_ropes(call: BlockCall, *, rotated_at_most: int) -> list[Rope | None]:
    """The ways in which the block's tables fit a head, the usual first. None is a block that does not rotate."""
    if (tables := rotary_tables(call)) is None:
        return [None]
    columns = tables.cos.shape[1]
    fits = {False: columns <= rotated_at_most and columns % 2 == 0, True: 2 * columns <= rotated_at_most}
    return [*(Rope(pairing, half) for pairing in get_args(Pairing) for half in fits if fits[half]), None]
