"""XLA devices, such as TPUs, through torch_xla's SPMD. Only this folder imports torch_xla."""
