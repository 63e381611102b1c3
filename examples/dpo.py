"""Direct preference optimisation, with LoRA: python examples/dpo.py [key=value ...]

A small language model learns to prefer praise to blame. It is scored on words that it has not met
in training. It needs the extra: pip install ".[tuning]"
"""

import itertools
import sys

import peft
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import treadle

DEFAULTS = {
    "max_steps": 30,
    "optimizer": {"lr": 1e-3},
    "save_frozen": False,
    "log_every": "10 steps",
    "validate_every": "15 steps",
    "validation": {"valid": {"at_start": True}},
    "extra": {"model": "distilbert/distilgpt2", "beta": 0.1},
}
THINGS = ["film", "book", "meal", "hotel", "concert", "lecture", "game", "service"]
PRAISE = "great wonderful superb lovely enjoyable brilliant delightful excellent charming splendid"
BLAME = "awful terrible boring poor dreadful bad horrible disappointing dull miserable"


def log_probability(model, text):
    """Of each row's answer, given its prompt."""
    logits = model(text["input_ids"], attention_mask=text["attention_mask"], use_cache=False).logits
    each = -F.cross_entropy(
        logits[:, :-1].transpose(1, 2), text["input_ids"][:, 1:], reduction="none"
    )
    return (each * text["is_answer"][:, 1:]).sum(1)


class DPO(treadle.Trainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reference = treadle.Frozen(self.model)

    def train_step(self, pair):
        chosen, rejected = (log_probability(self.model, text) for text in pair)
        before = log_probability(self.reference, pair[0]) - log_probability(self.reference, pair[1])
        loss = -F.logsigmoid(self.config.extra["beta"] * (chosen - rejected - before)).mean()
        return {"loss": loss, "accuracy": (chosen > rejected).float().mean()}


def loader(tokenizer, things, words):
    def encode(prompts, answers):
        text = dict(tokenizer(prompts, answers, padding=True, return_tensors="pt"))
        starts = torch.tensor([len(ids) for ids in tokenizer(prompts)["input_ids"]])
        places = torch.arange(text["input_ids"].shape[1])
        return text | {"is_answer": (places >= starts[:, None]) * text["attention_mask"]}

    def collate(rows):
        prompts = [f"The {thing} was" for thing, _, _ in rows]
        return [encode(prompts, [f" {row[side]}." for row in rows]) for side in (1, 2)]

    rows = list(itertools.product(things, PRAISE.split()[words], BLAME.split()[words]))
    return DataLoader(rows, 16, shuffle=True, collate_fn=collate)


def main():
    config = treadle.load_config(DEFAULTS, sys.argv[1:])
    torch.manual_seed(config.seed or 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.extra["model"])
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(config.extra["model"])
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    train, valid = (
        loader(tokenizer, THINGS[:6], slice(6)),
        loader(tokenizer, THINGS[6:], slice(6, None)),
    )
    result = (trainer := DPO(model, train, valid, config)).fit()
    trainer.save_pretrained(f"{result.run_dir}/adapter")
    first, last = result.history[0]["valid/accuracy"], result.metrics["valid/accuracy"]
    print(f"On held-out pairs, the accuracy went from {first:.2f} to {last:.2f}.")


if __name__ == "__main__":
    main()
