"""Note the operations that would make the host wait for a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.distributed.world import World
from trainer.engines.call_order import CallOrder
from trainer.loop import Loop

READS = ("_local_scalar_dense", "equal", "is_nonzero", "allclose")
SIZED_BY_VALUES = ("nonzero", "masked_select", "masked_scatter", "_unique2", "unique_consecutive")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class Waits(TorchDispatchMode):
    """`events` has the waits by name, and "update" for each call of the optimizer's kernel."""

    def __init__(self, is_on_device=lambda tensor: True, notes_forward=False):
        super().__init__()
        self.notes_forward = notes_forward
        self.events, self.is_on_device, self.is_paused = [], is_on_device, False

    def note(self, name, tensor):
        if self.is_on_device(tensor) and not self.is_paused:
            self.events.append(name)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as plain tensors
        name = function.overloadpacket.__name__
        masks = [x for x in args[1] if x is not None] if name in INDEXING else []
        if name in READS + SIZED_BY_VALUES or any(mask.dtype == torch.bool for mask in masks):
            self.note(name, args[0])
        elif name == "_fused_adamw_":
            self.events.append("update")
        elif name == "embedding" and "forward" not in self.events[-1:] and self.notes_forward:
            self.events.append("forward")
        return function(*args, **(kwargs or {}))


@contextmanager
def noting_waits(**options):
    """Also those that reach no dispatcher on a CPU. The ranks' messages are the host's own."""
    waits = Waits(**options)

    def noted(name):
        method = getattr(torch.Tensor, name)

        def call(tensor, *args, **kwargs):
            waits.note(name, tensor)
            return method(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, call)

    def on_an_idle_device(owner, name):
        """A small message whose reading costs no time, provided that no work is queued."""
        method = getattr(owner, name)

        def call(*args):
            before = len(waits.events)
            result = method(*args)
            waits.events[before:] = ["message"] * (len(waits.events) - before)
            return result

        return mock.patch.object(owner, name, call)

    def on_the_host(name):
        method = getattr(World, name)

        def call(*args):
            waits.is_paused = True
            result = method(*args)
            waits.is_paused = False
            return result

        return mock.patch.object(World, name, call)

    with (
        waits,
        noted("tolist"),
        noted("cpu"),
        on_the_host("_reduce"),
        on_the_host("all_gather"),
        on_an_idle_device(World, "sum_on_device"),
        on_an_idle_device(Loop, "_exchange_status"),
        on_an_idle_device(CallOrder, "check_passes"),
    ):
        yield waits.events
