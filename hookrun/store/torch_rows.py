"""A stored array as a torch `Dataset`. Imported only on demand, so that reading needs no torch."""

from typing import Any

import torch
from torch.utils.data import Dataset


class RowDataset(Dataset[Any]):
    def __init__(self, values: Any, labels: Any = None) -> None:
        self.values, self.labels = values, labels

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Any:
        row = torch.as_tensor(self.values[index])
        return row if self.labels is None else (row, self.labels[index].item())
