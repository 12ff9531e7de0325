"""`prism build-library`"""

from pathlib import Path

from prism.errors import RejectedInput


def build_library(folder: Path, /) -> None:
    """Build the C library and prism.h, and print their paths. This needs a C compiler.

    Parameters
    ----------
    folder
        Where they go. The library runs Prism from this Python environment, wherever it is copied to.
    """
    from prism.engine.library.build import build

    try:
        print(*build(folder), sep="\n")
    except OSError as error:
        raise RejectedInput(f"the library cannot be written to {folder}: {error.strerror}") from None
