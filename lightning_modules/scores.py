"""Loss and accuracy over an epoch."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassStatScores

_MOST_CONFUSION_CLASSES = 1000  # the matrix grows with their square


class Scores:
    """Steps only queue their tensors, so they neither wait for a GPU nor update a metric."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []
        self.summary: dict[str, float] = {}
        self.confusion: Tensor | None = None

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        self._steps.append((loss.detach(), logits.detach().argmax(1), labels))

    def clear(self) -> None:
        self._steps = []

    def summarize(self, classes: int, device: torch.device) -> dict[str, float]:
        """Over all processes, so each must call it, even one that saw no images."""
        loss = MeanMetric(nan_strategy="disable").to(device)
        counts = MulticlassStatScores(None, average="micro", validate_args=False).to(device)
        confusion = None
        if 2 <= classes <= _MOST_CONFUSION_CLASSES:
            confusion = MulticlassConfusionMatrix(classes, validate_args=False).to(device)
        nothing = torch.zeros(0, dtype=torch.int64, device=device)
        losses, predicted, labels = zip(
            *self._steps or [(nothing.sum(), nothing, nothing)], strict=True
        )
        loss.update(
            torch.stack(losses).float(), torch.tensor([len(part) for part in labels], device=device)
        )
        counts.update(torch.cat(predicted), torch.cat(labels))
        if confusion is not None:
            # A backbone may have spare outputs, and guesses of those have no column.
            known = torch.cat(predicted) < classes
            confusion.update(torch.cat(predicted)[known], torch.cat(labels)[known])
            self.confusion = confusion.compute().cpu()
        right, *_, samples = counts.compute().flatten().tolist()
        self.summary = {
            "loss": loss.compute().item(),
            "accuracy": right / max(samples, 1),
            "samples": samples,
        }
        return self.summary
