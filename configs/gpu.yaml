# For any task on a GPU. Name it after the task's own file:  -c configs/gsm8k.yaml configs/gpu.yaml
precision: auto
tf32: true
micro_batch_size: auto
compile: true
loggers: [wandb]
