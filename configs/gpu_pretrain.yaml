# A decoder of 12 x 768 on a GPU, at 65,536 tokens a step. Add --train_data and --max_steps.
task: pretrain
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
context: 1024
width: 768
layers: 12
heads: 12
global_batch_size: 64
learning_rate: 6e-4
precision: auto
micro_batch_size: auto
compile: true
num_workers: 2
loggers: [wandb]
