"""The ranks as replicas x shards x tensor-parallel, and a model's tensor-parallel plan."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system.torch_private import is_sharded


@functools.cache
def make_meshes(
    world: World, device_type: str, replicate: int, tensor_parallel: int, timeout_seconds: float
) -> tuple[DeviceMesh, DeviceMesh | None]:
    """The one for FSDP, and the tensor-parallel one, whose ranks are neighbours."""
    shard = world.size // (replicate * tensor_parallel)
    sizes = {"replicate": replicate, "shard": shard, "tp": tensor_parallel}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups() if mesh.ndim > 1 else ():
        group.set_timeout(datetime.timedelta(seconds=timeout_seconds))
    data = mesh[tuple(name for name in sizes if name != "tp")]
    return data, mesh["tp"] if "tp" in sizes else None


def apply_plan(model: nn.Module, parallelize: Callable[[Any], None], mesh: DeviceMesh) -> None:
    """Torch makes new parameters, one for each module. Ties and frozen flags are put back."""
    before = dict(model.named_parameters(remove_duplicate=False))
    parallelize(mesh)
    after = dict(model.named_parameters(remove_duplicate=False))
    if not any(map(is_sharded, after.values())):
        raise ConfigError(
            "parallelize has split no parameter, so all ranks of a group would do the same work. "
            "Check the names in its plan against the model's."
        )
    first_names: dict[int, str] = {}
    for name in [name for name in before if name in after]:
        first = first_names.setdefault(id(before[name]), name)
        if getattr(after[name], "placements", None) != getattr(after[first], "placements", None):
            raise ConfigError(
                f"{listing([first, name])} are tied, but parallelize has split them differently. "
                "An embedding and its head need RowwiseParallel and ColwiseParallel, or neither."
            )
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, after[first])
        after[first].requires_grad_(before[name].requires_grad)
