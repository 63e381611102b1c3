"""Fine-tune a language model on a text file: python examples/finetune_lm.py [key=value ...]

Name the file with extra.text=FILE; by default it is the help topics that ship with Python.
With run_dir=FOLDER, the same command continues a run that was killed.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from treadle import ByLength, Trainer, load_config

try:
    import transformers
except ImportError:
    raise SystemExit('This example needs its extra: pip install ".[transformers]"') from None

PADDING = -100
DEFAULTS = {
    "max_steps": 40,
    "grad_clip": 1,
    "optimizer": {
        "lr": 2e-4,
        "weight_decay": 0.1,
        "groups": [{"match": ["*.bias", "*.ln_*"], "weight_decay": 0, "name": "undecayed"}],
    },
    "schedules": {"lr": {"warmup": "10%", "decay": "cosine"}},
    "log_every": "10 steps",
    "validate_every": "20 steps",
    "save_every": "10 steps",
    "validation": {"valid": {"at_start": True, "max_batches": 4}},
    "extra": {
        "model": "distilbert/distilgpt2",
        "text": None,
        "longest": 128,
        "batch_size": 16,
        "piece_tokens": 512,
    },
}


class LanguageModel(Trainer):
    def train_step(self, tokens):
        # Padding is on the right, where a causal model's real tokens never look.
        logits = self.model(tokens[:, :-1].clamp(min=0), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PADDING)

    def on_valid_end(self, metrics):
        metrics["valid/perplexity"] = math.exp(metrics["valid/loss"])


def paragraphs(options):
    """Token sequences of varying length, without repeats, so that none is in both sets."""
    path = options["text"]
    text = (
        Path(path).expanduser().read_text(encoding="utf-8")
        if path
        else "\n\n".join(topics.values())
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    distinct = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    encoded = [torch.tensor(ids) for ids in tokenizer(list(distinct), verbose=False)["input_ids"]]
    return [piece for ids in encoded for piece in ids.split(options["longest"]) if len(piece) > 1]


def pad(sequences):
    return pad_sequence(sequences, batch_first=True, padding_value=PADDING)


def batches(sequences, options):
    """Each runs in pieces of similar length, so that little of it is padding."""
    collate = ByLength(pad, max_tokens=options["piece_tokens"])
    return DataLoader(sequences, options["batch_size"], shuffle=True, collate_fn=collate)


def main():
    config = load_config(DEFAULTS, sys.argv[1:])
    torch.manual_seed(config.seed or 0)
    sequences = paragraphs(config.extra)
    if (cut := len(sequences) // 10) == 0:
        raise SystemExit("The text is too short: it needs ten or more paragraphs.")
    loaders = (batches(part, config.extra) for part in (sequences[:-cut], sequences[-cut:]))
    model = transformers.AutoModelForCausalLM.from_pretrained(config.extra["model"])
    trainer = LanguageModel(model, *loaders, config)
    result = trainer.fit()
    if trainer.world.is_main:
        first, last = result.history[0]["valid/perplexity"], result.metrics["valid/perplexity"]
        print(f"Validation perplexity went from {first:.1f} to {last:.1f}.")


if __name__ == "__main__":
    main()
