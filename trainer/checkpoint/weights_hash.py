"""The hash of the weights that a --deterministic run prints and stores at each save.

Each rank hashes the tensors that it writes, so this gathers nothing. The result does not depend on
which rank had which tensor.
"""

import hashlib

import torch

from .. import state_json
from ..messages import notify


def digest_of(tensor: torch.Tensor) -> bytes:
    as_bytes = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return hashlib.sha256(as_bytes.numpy().data).digest()


def with_weights_hash(state_text: str, digests: dict[str, bytes]) -> str:
    """`digests` are those of all the model's tensors, by name."""
    state = state_json.loads(state_text)
    # A frozen base is in no checkpoint, so its fingerprint stands in for it.
    total = hashlib.sha256((state["base_fingerprint"] or "").encode())
    for name in sorted(digests):
        total.update(digests[name])
    state["deterministic"]["weights"] = short = total.hexdigest()[:12]
    notify(f"Weights at step {state['progress']['step']}: {short}")
    return state_json.dumps(state)
