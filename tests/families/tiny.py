"""A model type's default config, shrunk to some thousand parameters, and saved with a tokenizer."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, LAYERS, MOST_PARAMETERS = 264, 2, 20_000_000
_SIZES = {
    32: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim embedding_dim
        lru_width input_embedding_size output_embedding_size attention_hidden_size embed_dim
        cross_attention_hidden_size out_hidden_size output_proj_dims adapter_in_dim adapter_out_dim
        adapter_input_size hidden_size_global nemo_conv_channels shape_embed_dim base_channels
        downsample_hidden_size depthwise_separable_out_channel ext_pw_out_channel""",
    24: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff dim_ff
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        ffn_hidden_size intermediate_size_mlp expert_ffn_hidden_size feed_forward_size
        moe_shared_expert_intermediate_size dense_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels v_head_dim qk_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim global_head_dim index_head_dim swa_head_dim
        q_lora_rank kv_lora_rank o_lora_rank attention_head_size index_n_heads""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        mamba_chunk_size chunk_size hidden_size_per_layer_input laurel_rank mamba_d_head
        mamba_head_dim mamba_n_heads mamba_num_heads""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        time_step_rank mamba_dt_rank sliding_window sliding_window_size window_size
        attention_window_size index_topk""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads
        linear_num_heads num_global_key_value_heads swa_num_attention_heads swa_num_key_value_heads
        num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token moe_top_k
        o_groups""",
    1: """num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers index_num_heads""",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_DEPTHS_OF_PARTS = ("decoder_layers", "encoder_layers", "num_blocks")
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_TWO_KINDS = {"attn_layer_period": 2, "attn_layer_offset": 1}
OWN: dict[str, dict[str, Any]] = {
    **{kind: {"head_dim": 8} for kind in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": [0]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": _TWO_KINDS,
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_topk": 64},
    **{kind: {"layer_types": ["conv", "full_attention"]} for kind in ("lfm2", "lfm2_moe")},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 4, "indexer_compress_ratio": 2},
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "rwkv": {"rescale_every": 1},  # so that two layers meet what every sixth does
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": {"attention_hidden_size": 64, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}
"""What the rules above get wrong for a type's language model."""


def tiny_config(kind: str, **changes: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[kind]
    own = copy.deepcopy(OWN.get(kind, {})) | changes
    return config_class(**_shrunk(config_class(), own))


def _shrunk(default: Any, own: dict[str, Any]) -> dict[str, Any]:
    stored = default.to_dict()
    depth = getattr(default, "num_hidden_layers", None)
    small: dict[str, Any] = {}
    for name, value in stored.items():
        part = getattr(default, name, None) if name in default.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            is_text = name == "text_config"
            inner = OWN.get(part.model_type, {}) | own if is_text else {}
            small[name] = {"model_type": part.model_type, **_shrunk(part, inner)}
        elif name == "vocabulary_map":
            small[name] = {"<image>": VOCABULARY - 1}
        elif name == "per_layer_config":
            small[name] = {}
        elif name in _DEPTHS + _DEPTHS_OF_PARTS and isinstance(value, int):
            small[name] = LAYERS
        elif name in SIZES and (isinstance(value, int) or _is_needed(name)):
            small[name] = SIZES[name]
        elif isinstance(value, list | tuple) and len(value) == depth and "token" not in name:
            # One layer of each kind, as far as they go.
            kinds = [each for n, each in enumerate(value) if each not in value[:n]]
            small[name] = [SIZES[name]] * LAYERS if name in SIZES else [kinds[0], kinds[-1]]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            small[name] = {"bos": 0, "eos": 0, "pad": 1, "dec": 0}.get(name[:3], VOCABULARY - 1)
        elif name in ("is_decoder", "output_router_logits"):
            small[name] = True
        elif isinstance(value, float) and any(s in name for s in ("drop", "jitter")):
            small[name] = 0.0
    return small if "text_config" in small else small | own


def _is_needed(name: str) -> bool:
    """Some configs have no default for these."""
    return "expert" in name or name in ("num_key_value_heads", "head_dim", "vocab_size")


def save_tiny_model(kind: str, folder: Path, **changes: Any) -> None:
    config, auto = tiny_config(kind, **changes), transformers.AutoModelForCausalLM
    if (
        "text_config" in config.sub_configs
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        auto = transformers.AutoModelForImageTextToText  # as such a model is published
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # a gate that starts at zero would hide all that lies behind it
        for name, parameter in model.named_parameters():
            if "embed_positions" not in name:  # which may be a fixed table of sines
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)

    alphabet = ["</s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"eos_token": "</s>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        folder
    )
