"""A warning about the ranks' devices."""

import logging
import platform

import torch

from treadle.distributed.world import World
from treadle.errors import listing
from treadle.system import backends, devices

log = logging.getLogger(__name__)


def warn_of_shared_device(device: torch.device, world: World) -> None:
    if not backends.is_accelerator(device):
        return
    everyones = world.gather((platform.node(), devices.identity(device)))
    sharing = [r for r, own in enumerate(everyones) if own[1] and everyones.count(own) > 1]
    if sharing and world.is_main:
        log.warning(
            "Ranks %s share a device, which NCCL refuses. Use device: auto, and start no more "
            "ranks than there are devices.",
            listing(sharing),
        )
