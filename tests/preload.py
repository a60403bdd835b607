"""What the harness's fork server imports once, for all the ranks that it starts."""

import gc
import importlib

for name in (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "deepspeed.runtime.engine",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "jsonargparse",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
    "pandas",
    "pytest",
    "sklearn.metrics",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "peft",
    "trainer.backends.fsdp",
):
    importlib.import_module(name)
gc.freeze()
