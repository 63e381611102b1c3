"""Fine-tunes a small pretrained tagger with LoRA, tests it and publishes it.

`tagger.py train [STEP]` does that, and is killed at STEP. `tagger.py score` prints the F1 that
transformers' pipeline gets with the published folder.
"""

import json
import os
import random
import signal
import sys

import transformers as hf
from sklearn.metrics import f1_score

BASE = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = {
    "O": [
        "the",
        "a",
        "saw",
        "met",
        "left",
        "near",
        "with",
        "from",
        "old",
        "new",
        "may",
        "will",
        "house",
        "river",
        "spring",
    ],
    "PERSON": ["anna", "peter", "maria", "john", "may", "will", "paris", "jordan"],
    "PLACE": ["berlin", "london", "oslo", "paris", "jordan", "spring"],
    "DAY": ["monday", "friday", "may"],
}
TAGS = list(WORDS)


def sentences(count, seed):
    """Some words have several tags, so that no model gets all of them right."""
    chooser = random.Random(seed)
    tagged = [chooser.choices(TAGS, [80, 12, 6, 2], k=chooser.randint(3, 14)) for _ in range(count)]
    return [([chooser.choice(WORDS[tag]) for tag in tags], tags) for tags in tagged]


def f1(logits, labels):
    kept = labels != -100
    return {"f1": f1_score(labels[kept], logits.argmax(-1)[kept], average="macro")}


def train(fatal_step=None):
    import peft
    from torch.utils.data import DataLoader

    import treadle

    tokenizer = hf.AutoTokenizer.from_pretrained(BASE)

    def loader(count, seed):
        rows = [
            dict(tokenizer(" ".join(words)), labels=[-100, *map(TAGS.index, tags), -100])
            for words, tags in sentences(count, seed)
        ]
        collator = hf.DataCollatorForTokenClassification(tokenizer)
        return DataLoader(rows, 8, shuffle=seed == 0, collate_fn=collator)

    class Mortal(treadle.SupervisedTrainer):
        def on_step_end(self):
            if str(self.state.step) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    base = hf.AutoModelForTokenClassification.from_pretrained(BASE, id2label=dict(enumerate(TAGS)))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="TOKEN_CLS", lora_alpha=32))
    config = {"run_dir": "run", "max_epochs": 4, "optimizer": {"lr": 5e-3}, "save_frozen": False}
    config |= {"monitor": "valid/f1", "device": "cpu"}
    trainer = Mortal(model, loader(96, 0), loader(32, 1), config, metrics=[f1])
    trainer.fit()
    trainer.test(loader(100, 2))
    trainer.save_pretrained("published", merge=True)


def score():
    tagger = hf.pipeline("token-classification", "published", ignore_labels=[], device="cpu")
    rows = sentences(100, 2)
    guesses = [one["entity"] for words, _ in rows for one in tagger(" ".join(words))]
    print(json.dumps(f1_score([tag for _, tags in rows for tag in tags], guesses, average="macro")))


if __name__ == "__main__":
    {"train": train, "score": score}[sys.argv[1]](*sys.argv[2:])
