"""Group relative policy optimisation, with LoRA: python examples/grpo.py [key=value ...]

A small language model is rewarded for ending its sentence within a few tokens. It is scored on
prompts that it has not met in training. It needs the extra: pip install ".[tuning]"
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
    "max_steps": 40,
    "passes": 2,
    "minibatch": 16,
    "grad_clip": 1,
    "optimizer": {"lr": 3e-3},
    "save_frozen": False,
    "log_every": "8 steps",
    "validate_every": "20 steps",
    "validation": {"valid": {"at_start": True}},
    "monitor": "valid/reward",
    "mode": "max",
    "extra": {"model": "distilbert/distilgpt2", "group": 8, "tokens": 5, "clip": 0.2, "kl": 0.02},
}
# Each word is one token, so that prompts need no padding.
WHO = ["teacher", "doctor", "farmer", "child", "driver", "artist"]
DID = ["saw", "found", "bought", "wanted"]


class GRPO(treadle.OnPolicyTrainer):
    def __init__(self, model, full_stop, *arguments):
        super().__init__(model, *arguments)
        self.reference, self.full_stop = treadle.Frozen(self.model), full_stop

    def log_probabilities(self, model, tokens):
        """Of each token of the answers."""
        count = self.config.extra["tokens"]
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=count).logits
        return -F.cross_entropy(logits.transpose(1, 2), tokens[:, -count:], reduction="none")

    def answer(self, prompts):
        """A group of answers to each prompt, from the model's own distribution, with rewards."""
        tokens = prompts.repeat_interleave(self.config.extra["group"], 0)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        count, mask = self.config.extra["tokens"], torch.ones_like(tokens)
        tokens = self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, **options)
        return tokens, (tokens[:, -count:] == self.full_stop).any(1).float().view(len(prompts), -1)

    def collect(self, prompts):
        tokens, rewards = self.answer(prompts)
        self.log("reward", rewards.mean())
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-4
        )
        return {
            "tokens": tokens,
            "advantage": advantages.view(-1, 1),
            "old": self.log_probabilities(self.model, tokens),
            "reference": self.log_probabilities(self.reference, tokens),
        }

    def train_step(self, batch):
        now, clip = self.log_probabilities(self.model, batch["tokens"]), self.config.extra["clip"]
        ratio, advantage = (now - batch["old"]).exp(), batch["advantage"]
        gain = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        kl = (batch["reference"] - now).exp() - (batch["reference"] - now) - 1
        return {"loss": (self.config.extra["kl"] * kl - gain).mean(), "kl": kl.mean()}

    def valid_step(self, prompts):
        return {"reward": self.answer(prompts)[1].mean()}


def main():
    config = treadle.load_config(DEFAULTS, sys.argv[1:], config_class=treadle.OnPolicyConfig)
    torch.manual_seed(config.seed or 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.extra["model"])
    # Dropout would make the ratio of new to old probabilities noise.
    still = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    base = transformers.AutoModelForCausalLM.from_pretrained(config.extra["model"], **still)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    texts = [f"The {who} {did}" for who, did in itertools.product(WHO, DID)]
    prompts = tokenizer(texts, return_tensors="pt")["input_ids"]
    loaders = DataLoader(prompts[:16], 4, shuffle=True), DataLoader(prompts[16:], 8)
    result = GRPO(model, tokenizer.convert_tokens_to_ids("."), *loaders, config).fit()
    first, last = result.history[0]["valid/reward"], result.metrics["valid/reward"]
    print(f"On held-out prompts, the reward went from {first:.2f} to {last:.2f}.")


if __name__ == "__main__":
    main()
