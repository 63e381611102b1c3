"""Jobs for torch's CUDA code, on a GPU and on the null runtime.

The ResNet, the Llama, the GAN and the PINN have epochs of 51 steps, of which the last is short.
"""

import itertools

import peft
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import treadle
from tests.support import QUIET

RECORDED = QUIET | {"device": "cuda", "cuda_graph": True, "check_split": False}


def labelled(count, *shape):
    torch.manual_seed(count)
    return DataLoader(TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,))), 8)


def texts(count):
    """Each is padded, so that transformers takes one attention kernel, recording or not."""
    torch.manual_seed(count)
    ids = torch.randint(100, (count, 64))
    mask = torch.arange(64) < torch.randint(8, 64, (count, 1))
    columns = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return DataLoader(StackDataset(**columns), 8)


def layers(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.Tanh())][:-1])


def llama():
    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))


class Classify(treadle.Trainer):
    def train_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class Burgers(treadle.Trainer):
    def train_step(self, batch):
        u = self.model(x := batch[0].requires_grad_())
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        residual = slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * curve[:, 0]
        return residual.square().mean() + self.model(x.detach() * 0).square().mean()

    def valid_step(self, batch):
        return self.model(batch[0]).square().mean()


def resnet(config, callbacks):
    model, data = torchvision.models.resnet18(num_classes=10), labelled(403, 3, 32, 32)
    return Classify(model, data, labelled(16, 3, 32, 32), config, callbacks=callbacks)


def lora(config, callbacks):
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    return treadle.SupervisedTrainer(model, texts(403), texts(16), config, callbacks=callbacks)


def gan(config, callbacks):
    config = config | {"latent_dim": 4, "r1_gamma": 1, "r1_every": 4, "ema": True}
    parts = layers(4, 16, 6), layers(6, 16, 1), labelled(403, 6), labelled(16, 6)
    return treadle.GANTrainer(*parts, config, callbacks=callbacks)


def pinn(config, callbacks):
    data = labelled(403, 2), labelled(16, 2)
    return Burgers(layers(2, 32, 32, 1), *data, config | {"precision": "fp32"}, callbacks=callbacks)


def wide(sizes, cls=Classify, valid=None, **options):
    """A job whose memory is mostly activations."""
    data = [(torch.zeros(n, 16), torch.zeros(n, dtype=torch.long)) for n in sizes]
    config = RECORDED | {"max_epochs": 3, "keep_last": 0, "top_k": 0} | options
    return cls(layers(16, *[1024] * 9, 10), data, valid, config)
