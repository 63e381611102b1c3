"""Fine-tune a timm model on digits: python examples/finetune_timm.py [key=value ...]

It has layer decay, mixup, an EMA, and a backbone that thaws after the first epoch.
"""

import sys

import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from digits import accuracy, load_digits
from torch.utils.data import DataLoader

from treadle import Trainer, load_config

DEFAULTS = {
    "max_epochs": 4,
    "schedules": {"lr": {"warmup": "10%"}},
    "ema": {"decay": 0.9},
    "monitor": "valid/accuracy",
    "mode": "max",
    "log_every": "1 epoch",
    "extra": {"model": "hf-hub:timm/resnet18.a1_in1k", "pretrained": True, "size": 64, "lr": 3e-3},
}


class FineTuner(Trainer):
    mixup = timm.data.Mixup(mixup_alpha=0.2, num_classes=10)

    def build_optimizer(self):
        """For the head alone. The other layers' groups wait for their turn."""
        self.model.requires_grad_()  # timm leaves frozen parameters out.
        groups = timm.optim.param_groups_layer_decay(self.model, 0.05, layer_decay=0.9)
        self._backbone = [group for group in groups if group["lr_scale"] < 1]
        for group in self._backbone:
            for param in group["params"]:
                param.requires_grad = False
        head = [group for group in groups if group["lr_scale"] == 1]
        return torch.optim.AdamW(head, self.config.extra["lr"])

    def on_epoch_start(self):
        if self.state.epoch == 1:
            self.model.requires_grad_()
            for group in self._backbone:
                self.optimizer.add_param_group(dict(group))

    def logits(self, images):
        return self.model(F.interpolate(images, self.config.extra["size"], mode="bilinear"))

    def train_step(self, batch):
        images, soft_labels = self.mixup(*batch)
        return F.cross_entropy(self.logits(images), soft_labels)

    def valid_step(self, batch):
        logits = self.logits(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": accuracy(logits, batch[1])}


def main():
    config = load_config(DEFAULTS, sys.argv[1:])
    torch.manual_seed(config.seed or 0)
    name, pretrained = config.extra["model"], config.extra["pretrained"]
    model = timm.create_model(name, pretrained=pretrained, in_chans=1, num_classes=10)
    train, valid = load_digits()
    loaders = DataLoader(train, 50, shuffle=True), DataLoader(valid, 250)
    trainer = FineTuner(model.train(), *loaders, config)
    result = trainer.fit()
    if trainer.world.is_main:
        print(f"valid/accuracy {result.metrics['valid/accuracy']:.3f}")


if __name__ == "__main__":
    main()
