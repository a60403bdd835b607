# LoRA on GSM8K (Cobbe et al. 2021, MIT licence).
task: finetune
pretrained_model: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: hf:openai/gsm8k:train:main
eval_data: hf:openai/gsm8k:test:main
prompt_column: question
response_column: answer
lora_rank: 16
eval_at_start: true
loggers: [wandb]
