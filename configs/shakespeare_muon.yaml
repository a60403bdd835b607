# The same decoder and budget as shakespeare.yaml, with settings that were chosen on a split of the
# training text. Tiny Shakespeare was compiled by A. Karpathy (MIT licence).
task: pretrain
train_data: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
optimizer: muon_adamw
learning_rate: 4e-3
loggers: [wandb]
