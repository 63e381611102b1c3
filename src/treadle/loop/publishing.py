"""`save_pretrained`: a Hugging Face folder with the weights that `test` scores."""

import logging
from pathlib import Path
from typing import Any

from treadle.checkpoint import hugging_face
from treadle.checkpoint.remote import locate
from treadle.data.by_length import ByLength
from treadle.data.opening import named_sets
from treadle.errors import ConfigError
from treadle.loop import final_weights
from treadle.loop.session import Session
from treadle.reporting import progress
from treadle.task import Task

log = logging.getLogger(__name__)


def save_pretrained(
    session: Session, folder: str | Path, merge: bool, choice: final_weights.Choice, tokenizer: Any
) -> None:
    task, place = session.task, locate(folder)
    hugging_face.check_savable(task.model, merge)
    if tokenizer not in (None, False) and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(
            f"tokenizer must be a tokenizer or a processor, but is a {type(tokenizer).__name__}. "
            "Load it first, as with AutoTokenizer.from_pretrained."
        )
    found = _collators_own(task) if tokenizer is None else tokenizer
    with progress.messages(verbose=task.config.progress != "off"):
        with final_weights.lent(session, choice or final_weights.to_publish(session)) as which:
            task.world.on_main(lambda: hugging_face.save(task.model, place, merge, found))
        if task.world.is_main:
            log.info("Wrote %s to %s.", which, place)
        if task.world.is_main and found is None:
            log.warning(
                "%s has no tokenizer or processor from this run, which a pipeline needs. Pass "
                "tokenizer=, or tokenizer=False if the model takes none.",
                place,
            )


def _collators_own(task: Task) -> Any:
    """A processor comes first, since it holds its tokenizer."""
    loaders = [*named_sets(task.valid_loader).values()]
    own = task.train_loader
    for loader in [*(own.values() if isinstance(own, dict) else [own]), *loaders]:
        collator = getattr(loader, "collate_fn", None)
        collator = collator.collate_fn if isinstance(collator, ByLength) else collator
        given = getattr(collator, "keywords", {})  # As of a `functools.partial`.
        function = getattr(collator, "func", collator)
        owner = getattr(function, "__self__", function)  # As of `tokenizer.pad`.
        held = [given.get(name, getattr(owner, name, None)) for name in ("processor", "tokenizer")]
        for one in [*held, owner]:
            if hasattr(one, "save_pretrained"):
                return one
    return None
