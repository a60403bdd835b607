"""What a script for Hugging Face's Trainer relies on, for models from transformers or peft.

Nothing here imports those libraries: a model or a collator is known by where its class is from.
"""

from .columns import collator_for
from .export import export_pretrained, load_pretrained, probe_pretrained
from .loss import EvaluationLoss
from .models import transformers_model_in
from .padding import padded_on_demand

__all__ = [
    "EvaluationLoss",
    "collator_for",
    "export_pretrained",
    "load_pretrained",
    "padded_on_demand",
    "probe_pretrained",
    "transformers_model_in",
]
