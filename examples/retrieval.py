"""Fine-tune a sentence encoder for search: python examples/retrieval.py [key=value ...]

Given a function's name, such as "os path join", it is to find the first line of that function's
docstring. Each step compares 128 pairs with each other, in the memory of 16.
"""

import importlib
import inspect
import re
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, random_split

from treadle import ContrastiveTrainer, load_config
from treadle.metrics import Gathered

try:
    import transformers
except ImportError:
    raise SystemExit('This example needs its extra: pip install ".[transformers]"') from None

MODULES = """argparse array ast asyncio calendar cmath codecs collections configparser csv datetime
decimal difflib email.message fractions functools gzip heapq http.client inspect io ipaddress
itertools json logging mailbox math operator os os.path pathlib pickle platform queue random re
shutil signal smtplib socket sqlite3 statistics string subprocess sys tarfile tempfile threading
time tokenize traceback typing unicodedata unittest urllib.parse weakref zipfile"""
DEFAULTS = {
    "max_epochs": 3,
    "global_batch": 128,
    "optimizer": {"lr": 1e-4},
    "schedules": {"lr": {"warmup": "10%", "cooldown": "50%", "decay": "sqrt"}},
    "log_every": "1 epoch",
    "validation": {"valid": {"at_start": True}},
    "monitor": "valid/recall",
    "mode": "max",
    "extra": {"model": "sentence-transformers/all-MiniLM-L6-v2", "pairs": 1700, "held_out": 400},
}


def recall(queries, documents):
    """How often a query's own document is the nearest of all."""
    return ((queries @ documents.T).argmax(1) == torch.arange(len(queries))).float().mean()


class Retriever(ContrastiveTrainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.log_scale = nn.Parameter(torch.tensor(3.0))
        self.recall = Gathered(recall)

    def encode(self, tokens):
        hidden = self.model(**tokens).last_hidden_state
        return F.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))

    def embed(self, batch):
        return self.encode(batch["query"]), self.encode(batch["document"])

    def joint_loss(self, queries, documents):
        scores = queries @ documents.T * self.log_scale.exp()
        own = torch.arange(len(scores), device=scores.device)
        return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2

    def valid_step(self, batch):
        self.recall.update(*(embeddings := self.embed(batch)))
        return self.joint_loss(*embeddings)

    def valid_metrics(self):
        return {"recall": self.recall}


def documented():
    """Pairs of a name and a summary, with no summary twice."""
    found = {}
    for module in MODULES.split():
        members = [(f"{module} {n}", x) for n, x in vars(importlib.import_module(module)).items()]
        for path, owner in list(members):
            if isinstance(owner, type):
                members += [(f"{path} {n}", x) for n, x in vars(owner).items()]
        for path, member in members:
            if inspect.isroutine(member) and " _" not in path:
                summary = (inspect.getdoc(member) or "").partition("\n")[0]
                if len(summary) > 20 and "(" not in summary:
                    found.setdefault(summary, re.sub(r"[._]", " ", path))
    return [(name, summary) for summary, name in found.items()]


class Tokenize:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def __call__(self, pairs):
        options = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "pt"}
        names, summaries = (self.tokenizer(list(x), **options) for x in zip(*pairs, strict=True))
        return {"query": dict(names), "document": dict(summaries)}


def main():
    config = load_config(DEFAULTS, sys.argv[1:])
    torch.manual_seed(config.seed or 0)
    pairs, held_out = documented()[: config.extra["pairs"]], config.extra["held_out"]
    train, valid = random_split(pairs, [len(pairs) - held_out, held_out])
    tokenize = Tokenize(config.extra["model"])
    model = transformers.AutoModel.from_pretrained(config.extra["model"])
    loaders = (DataLoader(part, 16, part is train, collate_fn=tokenize) for part in (train, valid))
    result = (trainer := Retriever(model, *loaders, config)).fit()
    if trainer.world.is_main:
        first, last = result.history[0]["valid/recall"], result.metrics["valid/recall"]
        print(f"Recall at 1 among {held_out} unseen functions went from {first:.3f} to {last:.3f}.")


if __name__ == "__main__":
    main()
