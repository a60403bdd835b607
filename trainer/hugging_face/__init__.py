"""What a script for Hugging Face's Trainer relies on, for models from transformers or peft.

Nothing here imports those libraries: a model or a collator is known by where its class is from.
"""

from .columns import collator_for
from .export import export_pretrained
from .loss import EvaluationLoss
from .models import transformers_model_in
from .padding import padded_on_demand

__all__ = [
    "EvaluationLoss",
    "collator_for",
    "export_pretrained",
    "padded_on_demand",
    "transformers_model_in",
]
