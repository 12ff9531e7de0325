"""Give an error one line that names the model and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from prism.errors import ModelError


@contextmanager
def naming(model: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{model}: {' '.join(str(error).split())}") from None
    except OSError as error:
        other = f" ({error.filename})" if error.filename and str(error.filename) != model else ""
        raise ModelError(f"{model}: {error.strerror or error}{other}") from None
    except MemoryError:
        raise ModelError(f"{model}: there is not enough memory for it") from None
