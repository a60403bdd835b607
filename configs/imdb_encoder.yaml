# The same with a pretrained encoder:  sh scripts/run_train_fsdp.sh -c configs/imdb_encoder.yaml
task: classify
train_data: hf:stanfordnlp/imdb:train
eval_data: hf:stanfordnlp/imdb:test
text_column: text
label_column: label
pretrained_model: distilbert/distilbert-base-uncased
max_epochs: 1
log_every: 10
loggers: [wandb]
