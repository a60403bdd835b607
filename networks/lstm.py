"""An LSTM that reads a window of rows and predicts the next values."""

import torch
from torch import nn


class LSTMForecaster(nn.Module):
    def __init__(
        self, features: int, hidden: int, layers: int, horizon: int, dropout: float
    ) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, layers, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, horizon)

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        """(batch, window, features) -> (batch, horizon)"""
        states, _ = self.lstm(history)
        return self.head(self.dropout(states[:, -1]))
