# Next-hour temperature at JFK, from raw_data/. The launch scripts use this file when they are
# given neither -c nor --task. For your own table, add --train_data and --target_column.
task: forecast
loggers: [wandb]
