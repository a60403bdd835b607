# Sentiment of IMDB reviews (Maas et al. 2011), with the small model.
task: classify
train_data: hf:stanfordnlp/imdb:train
eval_data: hf:stanfordnlp/imdb:test
text_column: text
label_column: label
loggers: [wandb]
