"""Brings rank 0 the latest checkpoint that a survivor has left on another node's own disk."""

from pathlib import Path
from typing import IO

from treadle.checkpoint import files
from treadle.checkpoint.storage import Local
from treadle.distributed.world import World

_CHUNK_BYTES = 2**24


def fetch_latest(folder: Path, world: World) -> None:
    """A survivor leaves a mark beside its checkpoint, until a start has considered that."""
    marks = sorted(folder.glob(f".*{files.SURVIVOR_SUFFIX}"))
    names = [mark.name[1:].removesuffix(files.SURVIVOR_SUFFIX) for mark in marks]
    names = [name for name in names if (folder / name).is_file()]
    if world.is_main:
        names += [path.name for path in files.newest_first(Local(folder))[:1]]
    own = max([(files.place_of(name) or (0, 0), -world.rank, name) for name in names], default=None)
    if (latest := max(filter(None, world.gather(own)), default=None)) and (source := -latest[1]):
        opened = (folder / latest[2]).open("rb") if world.rank == source else None

        def pass_on(target: IO[bytes] | None) -> None:
            while chunk := world.broadcast(opened and opened.read(_CHUNK_BYTES), source):
                if target:
                    target.write(chunk)

        Local(folder / latest[2]).put(pass_on) if world.is_main else pass_on(None)
        if opened:
            opened.close()
        world.max([0])  # Until it is stored.
    for mark in marks:
        mark.unlink(missing_ok=True)
