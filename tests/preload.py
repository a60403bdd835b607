"""What the harness's fork server imports once, for all the ranks that it starts."""

import gc
import importlib.util
import os

import torch

# transformers imports torchao, which starts CUDA, and then no rank could be forked.
has_gpus = int(os.environ.get("SAMESTEP_TEST_GPUS", 0))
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
    "peft.tuners.lora.bnb",
    "trainer.engines.fsdp",
):
    if not (has_gpus and name.startswith(("transformers", "peft"))):
        is_optional = name.endswith("bnb")
        if not is_optional or importlib.util.find_spec("bitsandbytes"):
            importlib.import_module(name)
assert not torch.cuda.is_initialized(), "one of these imports has started CUDA"
gc.freeze()
