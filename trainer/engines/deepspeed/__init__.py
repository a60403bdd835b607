"""DeepSpeed: ZeRO stages 0 to 3, offload, and pipelines."""
