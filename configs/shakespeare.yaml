# A character-level decoder on Tiny Shakespeare (compiled by A. Karpathy, MIT licence).
task: pretrain
train_data: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
loggers: [wandb]
