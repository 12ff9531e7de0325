"""An open GGUF file: typed metadata, and tensors of the shapes that a model expects."""

import hashlib
import math
import os
import stat
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError
from prism.kernels.matrix import Blocks, Floats, Matrix
from prism.kernels.plan import Vector
from prism.weights.formats import decode_floats
from prism.weights.header import Tensor, read_header

T = TypeVar("T")


class ModelFile:
    """It notes what is asked for, so that a model can refuse a file that holds more than it understands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not block
        try:
            self._status = os.fstat(self._descriptor)
            if not stat.S_ISREG(self._status.st_mode):
                raise ModelError("this is not a regular file")
            self.metadata, self.tensors = read_header(self._descriptor)
        except BaseException:
            os.close(self._descriptor)
            raise
        self.size = self._status.st_size
        self.used: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def get(self, key: str, kind: type[T]) -> T | None:
        self.used.add(key)
        value = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and (type(value) is not kind or (isinstance(value, float) and not math.isfinite(value))):
            raise ModelError(f"metadata key {key} should be a {kind.__name__}, not {value!r:.40}")
        return value

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        if (value := self.get(key, kind)) is not None:
            return value
        if default is None:
            raise ModelError(f"metadata key {key} is missing")
        return default

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.used.add(name)
        if (tensor := self.tensors.get(name)) is None:
            raise ModelError(f"tensor {name} is missing")
        if tensor.shape != shape:
            raise ModelError(f"tensor {name} has the shape {tensor.shape}, but the metadata calls for {shape}")
        return tensor

    def _read(self, offset: int, size: int) -> NDArray[Any]:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise ModelError("the file shrank while it was being read")
        return np.frombuffer(data, np.uint8)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        tensor = self._tensor(name, (rows, columns))
        if tensor.format.coding is None:
            raise ModelError(f"tensor {name} has the type {tensor.format.name}, which is not supported")
        row_bytes = tensor.format.size(columns)

        def read(first: int, count: int) -> Blocks:
            return tensor.format.split(self._read(tensor.offset + first * row_bytes, count * row_bytes), count)

        return Matrix(rows, columns, tensor.format.coding, read)

    def vector(self, name: str, length: int) -> Vector:
        tensor = self._tensor(name, (length,))
        if not isinstance(tensor.format.coding, Floats) or tensor.format.block_weights > 1:
            raise ModelError(f"tensor {name} has the type {tensor.format.name}, but should hold plain floats")
        return decode_floats(self._read(tensor.offset, tensor.size), tensor.format.coding)

    def optional_vector(self, name: str, length: int) -> Vector | None:
        return self.vector(name, length) if name in self.tensors else None

    def sha256(self) -> str:
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise ModelError("the file changed while it was being read")
