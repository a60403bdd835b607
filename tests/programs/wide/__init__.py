"""Generated programs that vary all but the model: the loss, the data and the optimizer."""
