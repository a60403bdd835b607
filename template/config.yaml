# Settings for one experiment. They apply only when you name this file:
#     sh scripts/run_train_ddp.sh -c config.yaml
# Any flag can stand here, and a flag on the command line beats this file.
max_epochs: 10
global_batch_size: 64
# monitor: eval/loss  # The run's result is then the step with the best value of this metric.
loggers: []  # or [wandb], [tensorboard]
