"""Bonsai 2 stores its matrices in a rotated basis, so their inputs are rotated to match."""

import numpy as np

from prism.errors import ModelError
from prism.kernels.operations import Activations, Vector, padded
from prism.kernels.plan import Plan
from prism.weights.file import ModelFile

PREFIX = "prism.hadamard"
_EMBEDDING = "token_embd.weight"
_OUTPUT = "output.weight"
_CHOICES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
}


def _signs(file: ModelFile) -> dict[int, Vector]:
    widths, values = (file.value(f"{PREFIX}.sign_{key}", np.ndarray) for key in ("widths", "values"))
    whole = widths.dtype.kind in "iu" and (widths > 0).all() and len(set(widths.tolist())) == len(widths)
    if not whole or widths.sum() != len(values) or not np.isin(values, (-1, 1)).all():
        raise ModelError(f"{PREFIX}.sign_values should hold a +1 or -1 for each column of each of sign_widths")
    return dict(zip(widths.tolist(), np.split(values.astype(np.float32), widths.cumsum()), strict=False))


class Basis:
    """The basis that a file's matrices are stored in. With no transform, activations pass through unchanged."""

    def __init__(self, file: ModelFile) -> None:
        self._rotated: dict[Activations, Activations] = {}
        self._names: set[str] = set()
        self._inverse = False
        self.unused: set[str] = set()  # rotated matrices that no layer has asked for yet
        self.heads_grouped = False
        version = file.get(f"{PREFIX}.version", int)
        if version is None:
            return
        for key, choices in _CHOICES.items():
            value = file.value(f"{PREFIX}.{key}", str)
            if value not in choices:
                raise ModelError(f"{PREFIX}.{key} is {value[:80]!r}, which is not supported")
        self._block = block = file.value(f"{PREFIX}.block_size", int)
        if version not in (1, 2) or block < 1 or block & (block - 1):
            raise ModelError(f"{PREFIX} of version {version} with block_size {block} is not supported")
        names = file.value(f"{PREFIX}.weight_names", list)
        inverse = file.value(f"{PREFIX}.inverse_weight_names", list, [])
        if not names or len(set(names)) < len(names) or inverse not in ([], [_EMBEDDING]):
            raise ModelError(f"{PREFIX}.weight_names must list each matrix once, and only {_EMBEDDING} can be inverse")
        tied = bool(inverse) and _OUTPUT not in file.tensors
        if not tied == (version == 2) == file.value(f"{PREFIX}.tied_output", bool, False):
            raise ModelError(
                f"{PREFIX}: version 2, tied_output and a rotated embedding with no output matrix go together"
            )
        self._names = {*names, *inverse}
        self._inverse = bool(inverse)
        self.unused = set(names)
        self._signs = _signs(file) if file.value(f"{PREFIX}.sign_mode", str) == "explicit" else None
        self.heads_grouped = file.value(f"{PREFIX}.gdn_v_grouped", bool, False)

    def rotates(self, name: str) -> bool:
        """Whether the matrix `name` is stored in the rotated basis."""
        return name in self._names

    def _transform(self, plan: Plan, x: Activations, width: int, *, inverse: bool) -> Activations:
        signs = np.ones(width, np.float32) if self._signs is None else self._signs.get(width)
        if signs is None or width % self._block:
            raise ModelError(f"{PREFIX} has no signs, or no whole number of blocks, for the width {width}")
        if x.width > width:  # a padded row for each chosen expert
            signs = np.tile(np.pad(signs, (0, padded(width) - width)), x.width // padded(width))
        return plan.hadamard(x, signs, self._block, inverse=inverse)

    def input_of(self, plan: Plan, name: str, x: Activations, width: int) -> Activations:
        """What the matrix `name`, which has `width` columns, is to be multiplied by."""
        if not self.rotates(name):
            return x
        self.unused.discard(name)
        if x not in self._rotated:
            self._rotated[x] = self._transform(plan, x, width, inverse=False)
        return self._rotated[x]

    def embedded(self, plan: Plan, x: Activations) -> Activations:
        """Rows of the embedding table, turned back to the ordinary basis."""
        return self._transform(plan, x, x.width, inverse=True) if self._inverse else x
