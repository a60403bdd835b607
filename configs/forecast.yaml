# Next-hour temperature at JFK, from raw_data/: what the launch scripts train when given no flags.
# For your own table, add --train_data and --target_column.
task: forecast
loggers: [wandb]
