"""`prism convert`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from prism.cli.terminal import progress_bars
from prism.errors import RejectedInput
from prism.options.supervisor import as_quant


def convert(
    source: str,
    out: Path,
    *,
    quant: Annotated[str, Parameter(name="--type")] = "Q8_0",
    force: bool = False,
    cache_dir: str | None = None,
) -> None:
    """Convert a safetensors checkpoint to a GGUF file.

    Parameters
    ----------
    source
        A checkpoint folder, or `org/name[@REVISION]` on the Hugging Face hub.
    out
        The file to write.
    quant
        BF16, Q8_0 or Q4_0; or Q1_0 or Q2_0, where that loses nothing.
    force
        Replace the file if it exists.
    cache_dir
        Where downloads go.
    """
    from prism.weights import convert, locate

    kind = as_quant(quant)
    if out.is_dir() or not out.parent.is_dir():
        raise RejectedInput(f"{out} is a folder, or is in one that does not exist")
    if out.exists() and not force:
        raise RejectedInput(f"{out} exists; --force replaces it")
    with locate.naming(source), progress_bars() as progress:
        folder = locate.checkpoint_folder(source, cache_dir, progress)
        convert.convert(folder, out, kind, progress)
