# Next-hour PM2.5 in Beijing (Liang et al. 2015, CC BY 4.0). Save the CSV of the UCI repository's
# "Beijing PM2.5" under this name, or give --train_data.
task: forecast
train_data: raw_data/beijing_pm25.csv
target_column: pm2.5
time_column: [year, month, day, hour]
loggers: [wandb]
