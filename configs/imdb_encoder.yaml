# IMDB with a pretrained encoder:  sh scripts/run_train_fsdp.sh -c configs/imdb_encoder.yaml
task: classify
train_data: hf:stanfordnlp/imdb:train
eval_data: hf:stanfordnlp/imdb:test
text_column: text
label_column: label
pretrained_model: sentence-transformers/all-MiniLM-L6-v2
# On a CPU, dropout inside attention rules out the fast kernel.
model_config: {attention_probs_dropout_prob: 0.0}
learning_rate: 1e-4
max_epochs: 1
log_every: 10
loggers: [wandb]
