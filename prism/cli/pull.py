"""`prism pull`"""

from prism.cli.terminal import progress_bars


def pull(model: str, *, cache_dir: str | None = None) -> None:
    """Download a model, or its latest revision, and print the path of its GGUF file. An interrupted download resumes.

    Parameters
    ----------
    model
        `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    cache_dir
        Where downloads and converted models go.
    """
    from prism.weights.locate import locate, naming

    with naming(model), progress_bars() as progress:
        path = locate(model, cache_dir, progress, hub="always", runnable=True)
        path.stat()  # a local file that is missing must be an error too
    print(path)
