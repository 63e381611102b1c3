"""The peak memory that each feature adds to a fit of a LoRA adapter on a base of 540 MB.

python -m benchmarks.frozen_memory. It needs the `tuning` extra, and Linux.
"""

import contextlib
import io
import multiprocessing
import tempfile

import peft
import torch
import transformers as hf

from treadle import SupervisedTrainer
from treadle.system import devices

SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
CASES = ("fit", "ema", "test", "dry_run", "best checkpoint before a hook", "export of the adapter")


class Hooked(SupervisedTrainer):
    def on_epoch_end(self):
        pass


def peak_mb(case):
    base = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    data = [dict.fromkeys(("input_ids", "labels"), torch.randint(1000, (2, 16)))] * 2
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = {"run_dir": folder, "max_epochs": 2, "save_frozen": False, "progress": "off"}
        config |= {"device": "cpu", "ema": case == "ema"}
        trainer = (Hooked if "hook" in case else SupervisedTrainer)(model, data, data, config)
        if case == "dry_run":
            trainer.dry_run()
        trainer.fit()
        if case == "test":
            trainer.test(data)
        if "export" in case:
            trainer.save_pretrained(f"{folder}/adapter", weights="best")
    return devices.peak_process_memory_mb()


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.map(peak_mb, CASES, chunksize=1)
    for case, peak in zip(CASES, peaks, strict=True):
        print(f"{case:32}{peak:6.0f} MB  {peak / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
