"""An open GGUF file: typed metadata, and tensors of the shapes that a model expects."""

import hashlib
import math
import os
import stat
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError
from prism.kernels.matrix import Floats, Matrix
from prism.kernels.operations import Vector
from prism.weights.formats import decode_floats
from prism.weights.header import Tensor, read_header
from prism.weights.names import PART, parts_of

T = TypeVar("T")


class ModelFile:
    """An open GGUF file, or all the parts of a split one. Use it in a `with` block.

    `used` collects the keys and tensors that are asked for, so that a model can refuse a file that holds more than it
    understands.
    """

    def __init__(self, path: Path) -> None:
        self.used: set[str] = set()
        self.tensors: dict[str, Tensor] = {}
        self._parts: dict[int, os.stat_result] = {}  # by descriptor
        self._part_of: dict[str, int] = {}
        try:
            self.metadata = self._open(path)
            count = self.value("split.count", int, 1)
            if count > 1:
                self._open_parts(path, count)
        except BaseException:
            self.__exit__()
            raise
        self.size = sum(status.st_size for status in self._parts.values())

    def _open(self, path: Path) -> dict[str, Any]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not block
        self._parts[descriptor] = os.fstat(descriptor)
        if not stat.S_ISREG(self._parts[descriptor].st_mode):
            raise ModelError("this is not a regular file")
        metadata, tensors = read_header(descriptor)
        repeated = tensors.keys() & self.tensors.keys()
        if repeated:
            raise ModelError(f"tensor {min(repeated)[:80]!r} is in two parts")
        self.tensors |= tensors
        self._part_of |= dict.fromkeys(tensors, descriptor)
        return metadata

    def _open_parts(self, path: Path, count: int) -> None:
        """Any part stands for the whole model. The first has its metadata."""
        match = PART.fullmatch(path.name)
        if not match or int(match[3]) != count:
            raise ModelError(f"it is one of {count} parts, but is not named like NAME-00001-of-{count:05}.gguf")
        self.__exit__()
        self.tensors = {}
        for number, part in enumerate(map(path.with_name, parts_of(path.name))):
            try:
                metadata = self._open(part)
                if (metadata.get("split.no"), metadata.get("split.count")) != (number, count):
                    raise ModelError("its header gives it another number")
            except ModelError as error:
                raise ModelError(f"part {part.name}: {error}") from None
            if number == 0:
                self.metadata = metadata

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._parts:
            os.close(self._parts.popitem()[0])

    def get(self, key: str, kind: type[T]) -> T | None:
        """A metadata value, or None if it is absent. Raises `ModelError` if it has another type."""
        self.used.add(key)
        value = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and (type(value) is not kind or (isinstance(value, float) and not math.isfinite(value))):
            raise ModelError(f"metadata key {key} should be a {kind.__name__}, not {value!r:.40}")
        return value

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """As `get`, but an absent key gives `default`, or raises `ModelError` if there is none."""
        value = self.get(key, kind)
        if value is not None:
            return value
        if default is None:
            raise ModelError(f"metadata key {key} is missing")
        return default

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.used.add(name)
        tensor = self.tensors.get(name)
        if tensor is None:
            raise ModelError(f"tensor {name} is missing")
        if [size for size in tensor.shape if size > 1] != [size for size in shape if size > 1]:
            raise ModelError(f"tensor {name} has the shape {tensor.shape}, but the metadata calls for {shape}")
        return tensor

    def _read(self, tensor: Tensor, start: int, size: int) -> NDArray[Any]:
        data = os.pread(self._part_of[tensor.name], size, tensor.offset + start)
        if len(data) < size:
            raise ModelError("the file shrank while it was being read")
        return np.frombuffer(data, np.uint8)

    def matrix(self, name: str, *shape: int) -> Matrix:
        """The last of `shape` is the columns. Any stack of matrices gives its rows one after another."""
        tensor = self._tensor(name, shape)
        if tensor.format.coding is None:
            raise ModelError(f"tensor {name} has the type {tensor.format.name}, which is not supported")
        return tensor.format.matrix(math.prod(shape[:-1]), shape[-1], partial(self._read, tensor))

    def vector(self, name: str, *shape: int) -> Vector:
        """Read a small tensor of plain floats now, as float32."""
        tensor = self._tensor(name, shape)
        if not isinstance(tensor.format.coding, Floats) or tensor.format.block_weights > 1:
            raise ModelError(f"tensor {name} has the type {tensor.format.name}, but should hold plain floats")
        return decode_floats(self._read(tensor, 0, tensor.size), tensor.format.coding).reshape(shape)

    def optional_vector(self, name: str, length: int) -> Vector | None:
        """As `vector`, or None if the file has no such tensor."""
        return self.vector(name, length) if name in self.tensors else None

    def sha256(self) -> str:
        """The SHA-256 of all the parts, joined."""
        digest = hashlib.sha256()
        for descriptor, status in self._parts.items():
            for offset in range(0, status.st_size, 1 << 20):
                digest.update(os.pread(descriptor, 1 << 20, offset))
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """Raise `ModelError` if any part has been written to since it was opened."""
        for descriptor, before in self._parts.items():
            now = os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise ModelError("the file changed while it was being read")
