"""Train a small model on synthetic images."""

from itertools import count
from pathlib import Path

from xrayfuse.console import print_note
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.results.run import Run
from xrayfuse.workflows.arguments import prepare_arguments
from xrayfuse.workflows.train import train

NOTICE = "The images are synthetic phantoms. These scores say nothing about real X-rays."


@prepare_arguments
def demo(out: StrPath | None = None, overwrite: bool = False) -> Run:
    """Draw phantoms into `out/phantoms`, and train the recipe `demo` on them.

    Args:
        out: By default the first unused path of `runs/demo`, `runs/demo-2`, ….
        overwrite: Replace a run in `out`.

    Returns:
        The run. Its scores say nothing about real X-rays.
    """
    if out is None:
        candidates = (
            Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1)
        )
        out = next(path for path in candidates if not path.exists())
    phantoms = Path(out, "phantoms")
    if not overwrite and (phantoms.exists() or Path(out, "metrics.json").exists()):
        raise XrayfuseError(f"{out} already holds a run. Choose another --out, or --overwrite")
    print_note(f"Drawing synthetic chest phantoms into {phantoms}.")
    return train(write_phantoms(phantoms), out, "demo", overwrite=overwrite)
