"""Fine-tuning on texts of uneven length: `ByLength` beside transformers' Trainer.

The texts are the docstrings of Python's library. The models are pretrained, and on a CPU they are
cut down to their first layers and to the tokens that the texts use. Each run has a process of its
own, so that its peak memory is its own.
"""

import ast
import contextlib
import functools
import io
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from treadle import ByLength, SupervisedTrainer
from treadle.system import devices

STEP, MICRO_BATCH, LONGEST, MAX_TOKENS = 64, 8, 512, 2048
TEXTS, HELD_OUT, EQUAL_LENGTH = 768, 192, 32
GOAL = 0.4
MODELS = {
    "a causal model with LoRA": "distilbert/distilgpt2",
    "an encoder that classifies": "sentence-transformers/all-MiniLM-L6-v2",
}


class Job(NamedTuple):
    name: str
    device: str
    #: Whether the texts are cut to one length.
    is_even: bool = False

    @property
    def is_causal(self):
        return "gpt" in self.name


def docstrings():
    """Each with whether it is a class's."""
    found = {}
    for path in sorted(Path(ast.__file__).parent.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                text = " ".join((ast.get_docstring(node) or "").split())
                found |= {text: isinstance(node, ast.ClassDef)} if len(text.split()) >= 12 else {}
    return random.Random(0).sample(sorted(found.items()), TEXTS + HELD_OUT)


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
    labels = torch.tensor([row["label"] for row in rows]) if "label" in rows[0] else ids
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}


def prepared(job):
    """The model, and the rows to train on and to hold out."""
    import peft
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    texts, kinds = zip(*docstrings(), strict=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(job.name)
    encoded = tokenizer(list(texts), truncation=True, max_length=LONGEST)["input_ids"]
    if job.is_even:
        encoded = [(ids * EQUAL_LENGTH)[:EQUAL_LENGTH] for ids in encoded]
    ids = list(map(torch.tensor, encoded))

    torch.manual_seed(0)
    kind = hf.AutoModelForCausalLM if job.is_causal else hf.AutoModelForSequenceClassification
    fewer = {"num_hidden_layers": 1 if job.is_causal else 2} if job.device == "cpu" else {}
    model = kind.from_pretrained(job.name, **fewer)
    if job.device == "cpu":
        used = torch.cat(ids).unique()
        kept = model.get_input_embeddings().weight.data[used]
        model.resize_token_embeddings(len(used)).weight.data.copy_(kept)
        ids = [torch.searchsorted(used, row) for row in ids]
    if job.is_causal:
        model.config.use_cache = False
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    rows = [
        {"input_ids": row} | ({} if job.is_causal else {"label": int(is_class)})
        for row, is_class in zip(ids, kinds, strict=True)
    ]
    return model, rows[:TEXTS], rows[TEXTS:]


def with_transformers(job, model, train, valid, folder, order="random"):
    import transformers as hf

    options = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=MICRO_BATCH,
        per_device_eval_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=STEP // MICRO_BATCH,
        num_train_epochs=1,
        train_sampling_strategy=order,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=job.device == "cpu",
        bf16=job.device != "cpu",
    )
    trainer = hf.Trainer(model, options, collate, train)
    calls = {"fit": trainer.train, "validate": lambda: trainer.evaluate(valid)}
    return calls | ({} if job.is_causal else {"predict": lambda: trainer.predict(valid)})


def with_treadle(job, model, train, valid, folder, max_tokens=MAX_TOKENS):
    """Without `max_tokens`, the batches are cut into as many even micro-batches."""
    own = ByLength(collate, max_tokens, "input_ids") if max_tokens else collate
    config = {"run_dir": folder, "max_epochs": 1, "grad_clip": 1, "save_frozen": False}
    config |= {"device": job.device, "precision": "fp32" if job.device == "cpu" else "bf16"}
    config |= {"progress": "off", "micro_batch": None if max_tokens else MAX_TOKENS // EQUAL_LENGTH}
    loader = DataLoader(train, STEP, shuffle=True, collate_fn=own)
    trainer, held_out = (
        SupervisedTrainer(model, loader, None, config),
        DataLoader(valid, STEP, collate_fn=own),
    )
    calls = {"fit": trainer.fit, "validate": lambda: trainer.validate(held_out)}
    return calls | ({} if job.is_causal else {"predict": lambda: trainer.predict(held_out)})


def measure(job, contender):
    """The seconds of each call, and the peak memory in MB."""
    model, train, valid = prepared(job)
    device, found = torch.device(job.device), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, call in contender(job, model, train, valid, folder).items():
            began = time.perf_counter()
            call()
            devices.synchronize(device)
            found[name] = time.perf_counter() - began
    on_device = devices.memory_metrics(device).get("device_memory_mb")
    return found | {"memory": on_device or devices.peak_process_memory_mb()}


def compare(title, job, contenders, rounds):
    results = {name: [] for name in contenders}
    # A spawned process would report this one's peak memory, if that is the larger.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                results[name].append(pool.apply(measure, (job, contenders[name])))
    (baseline, base), *others = results.items()
    figures = (f"{key} {statistics.median(x[key] for x in base):.4g}" for key in base[0])
    print(f"\n{title}\n  {baseline}, in seconds and MB: {', '.join(figures)}")
    for name, found in others:
        pairs = list(zip(found, base, strict=True))
        ratios = {key: statistics.median(a[key] / b[key] for a, b in pairs) for key in base[0]}
        print(f"  {name:18}" + ", ".join(f"{k} {x:.2f}" for k, x in ratios.items()), flush=True)


def padding(job):
    """Its share of the micro-batches as they come, and of the pieces."""
    rows, by_length = prepared(job)[1], ByLength(collate, MAX_TOKENS, "input_ids")
    usual = [collate(rows[n : n + MICRO_BATCH]) for n in range(0, TEXTS, MICRO_BATCH)]
    pieces = [x for n in range(0, TEXTS, STEP) for x in by_length(rows[n : n + STEP]).batches]
    masks = (torch.cat([x["attention_mask"].flatten() for x in way]) for way in (usual, pieces))
    return [1 - mask.float().mean() for mask in masks]


def uneven_texts(options):
    rounds, part = max(1, options.repeats // 3), functools.partial
    for title, name in MODELS.items():
        job = Job(name, options.device)
        shares = "{:.0%} padding, and {:.0%} by length".format(*padding(job))
        contenders = {"Trainer": with_transformers}
        contenders["group_by_length"] = part(with_transformers, order="group_by_length")
        contenders["ByLength"] = with_treadle
        compare(f"An epoch of {title} ({shares}); the goal is {GOAL}", job, contenders, rounds)
    contenders = {"Treadle": part(with_treadle, max_tokens=None), "ByLength": with_treadle}
    compare("Texts of one length", job._replace(is_even=True), contenders, options.repeats)
