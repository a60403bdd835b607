# LoRA on a GPU, with a base in half precision and no padding. Add --train_data, or name this
# after a task's own file:  -c configs/gsm8k.yaml configs/gpu_lora.yaml
task: finetune
lora_rank: 16
precision: auto
half_weights: true
padding_free: true
micro_batch_size: auto
compile: true
loggers: [wandb]
