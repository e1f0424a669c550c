"""Padded tensors and `Tokens`, as the formulas take them."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rfkernels._base.checks import bad_input
from rfkernels._base.lookup import Embedding, is_one_hot
from rfkernels._base.messages import sample_name
from rfkernels._base.sequences import Sequences, as_sequences, rows_of
from rfkernels._base.symbols import rows_in
from rfkernels._base.tokens import Spelling, Tokens, nature_of


class Padded(NamedTuple):
    """Sequences whose real tokens come first, and whose padding is zero."""

    tokens: Tensor  # (n, T, d)
    mask: Tensor  # (n, T)
    ids: Tokens | None = None  # If the tokens are one-hot.

    def on_host(self) -> Sequences:
        return Sequences.from_padded(self.tokens.detach().cpu().numpy(), self.mask.cpu().numpy())


def read_padded(batches: dict[str, tuple[Any, Any]], like: Tensor, flat: bool) -> list[Padded]:
    """Read X and perhaps Y, each with its mask. `like` has the module's type and device."""
    tokens = [X for X, _ in batches.values() if isinstance(X, Tokens)]
    symbols = [rows_of(X).compacted().symbols for X in tokens if is_one_hot(rows_of(X))]
    natures = [nature_of(X) if isinstance(X, Tokens) else "vectors" for X, _ in batches.values()]
    if natures[0] != natures[-1]:
        raise bad_input("Y", f"has tokens that are {natures[-1]}, but those of X are {natures[0]}.")
    alphabet, both = reduce(np.union1d, symbols) if symbols else None, []
    for (name, (X, mask)), mask_name in zip(batches.items(), ("mask", "mask_y"), strict=False):
        if not isinstance(X, Tokens):
            both.append(_of_tensor(X, mask, name, mask_name, flat))
        elif mask is None:
            padded = _of_tensor(*_embedded(X, alphabet, like)[:2], name, mask_name, flat)
            both.append(padded._replace(ids=X) if symbols else padded)
        else:
            raise bad_input(mask_name, "is for tensors. Write Tokens.from_padded(ids, mask).")
    x, y = (f"d={X.shape[2]}, {X.dtype}, on {X.device}" for X, *_ in (both[0], both[-1]))
    if x != y:
        raise bad_input("Y", f"has tokens of {y}, but X of {x}.")
    return both


def _of_tensor(X: Any, mask: Any, name: str, mask_name: str, flat: bool) -> Padded:
    X = torch.from_numpy(X.copy()) if isinstance(X, np.ndarray) and X.dtype.kind == "f" else X
    if not isinstance(X, Tensor) or X.dtype not in (torch.float32, torch.float64) or X.is_nested:
        found = f"a tensor of {X.dtype}" if isinstance(X, Tensor) else f"a {type(X).__name__}"
        wanted = "a padded tensor of float32 or float64, or rk.Tokens(ids)"
        raise bad_input(name, f"is {found}, but a PyTorch kernel takes {wanted}.")
    X = X[:, None] if flat and X.ndim == 2 else X
    if X.ndim != 3 or not all(X.shape[1:]):
        raise bad_input(name, f"must have shape (n, tokens, d), got {tuple(X.shape)}.")
    if mask is None:
        mask = torch.ones(X.shape[:2], dtype=torch.bool, device=X.device)
        if (X[:, [0, -1]] == 0).all(2).any():  # The rule for zero padding is the plain kernels'.
            as_sequences(X.detach(), name, held_zeros=flat or None)
    mask = torch.as_tensor(mask, device=X.device)
    if mask.shape != X.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        fault = f"must have shape {tuple(X.shape[:2])} and be true or false, but has shape "
        raise bad_input(
            mask_name, f"{fault}{tuple(mask.shape)} and holds {mask.unique().tolist()!s:.40}."
        )
    X = torch.where((mask := mask != 0)[..., None], X, 0.0)
    require_each(mask.any(1), name, "has no tokens.")
    require_each(X.isfinite().flatten(1).all(1), name, "holds NaN or inf.")
    longest = int(mask.sum(1).max()) if len(X) else X.shape[1]
    order = torch.argsort(~mask, dim=1, stable=True)[:, :longest]
    return Padded(X.take_along_dim(order[..., None], 1), mask.take_along_dim(order, 1))


def require_each(holds: Tensor, name: str, fault: str) -> None:
    """Refuse the first sequence of which something does not hold."""
    if not holds.all():
        first = int(holds.int().argmin())
        raise bad_input(sample_name(first, name, "Sequence"), fault, first)


def _embedded(X: Tokens, alphabet: Any, like: Tensor) -> Padded:
    """The vectors of X, taken from its tables as they are now."""
    (symbols, places, embeddings, positions, _), lookup = Spelling.of(X), rows_of(X)
    like = next((table.tensor for table in lookup.tables if table.source is not None), like)

    def rows(table: Embedding, numbers: Any) -> Tensor:
        if (source := table.source) is None:
            return like.new_tensor(table.vectors[numbers])
        numbers = torch.tensor(numbers, device=table.tensor.device)
        return torch.as_tensor(source(numbers) if callable(source) else source[numbers]).to(like)

    if embeddings is None:
        vectors = like.new_tensor(lookup.in_alphabet(alphabet).toarray())
    else:
        vectors = rows(embeddings, rows_in(embeddings, symbols, X.offsets, "X"))
    if positions is not None:
        added = rows(positions, places)
        vectors = torch.cat([vectors, added], 1) if embeddings is None else vectors + added
    is_real = np.arange(X.lengths.max(initial=1)) < X.lengths[:, np.newaxis]
    mask = torch.tensor(is_real, device=like.device)
    return Padded(
        vectors.new_zeros(*mask.shape, vectors.shape[1]).index_put((mask,), vectors), mask
    )
