"""Loss and accuracy over an epoch."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from .loaders import class_numbers

_MOST_CONFUSION_CLASSES = 1000  # the matrix grows with their square


class Scores:
    """Steps only queue their tensors, so they neither wait for a GPU nor update a metric."""

    logit_count = 0  # of each image, once a step has been added

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []
        self.summary: dict[str, float] = {}
        self.confusion: Tensor | None = None
        self._class_counts = torch.zeros(3, 0)  # rows: its images, guesses of it, right guesses

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        self.logit_count = logits.shape[1]
        self._steps.append((loss.detach(), logits.detach().argmax(1), class_numbers(labels)))

    def clear(self) -> None:
        self._steps = []
        self.summary = {}

    def summarize(self, classes: int, device: torch.device) -> dict[str, float]:
        """Over all processes, so each must call it, even one that saw no images."""
        nothing = torch.zeros(0, dtype=torch.int64, device=device)
        steps = self._steps or [(nothing.sum(), nothing, nothing)]
        losses, step_guesses, step_labels = zip(*steps, strict=True)
        guesses, labels = torch.cat(step_guesses), torch.cat(step_labels)

        # Not torchmetrics' MeanMetric: it either drops a NaN or ignores the batches' sizes.
        sizes = torch.tensor([len(part) for part in step_labels], device=device)
        total_loss = (torch.stack(losses).float() * sizes).sum()

        # A backbone may have spare outputs. One more column takes whatever is not a class.
        kinds = labels, guesses, labels[guesses == labels]
        counts = torch.stack([x.clamp(0, classes).bincount(minlength=classes + 1) for x in kinds])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(counts)
            torch.distributed.all_reduce(total_loss)
        self._class_counts = counts[:, :classes].cpu()
        samples, _, right = counts.sum(1).tolist()

        if 2 <= classes <= _MOST_CONFUSION_CLASSES:
            confusion = MulticlassConfusionMatrix(classes + 1, validate_args=False).to(device)
            confusion.update(guesses.clamp(0, classes), labels.clamp(0, classes))
            self.confusion = confusion.compute()[:classes, :classes].cpu()
        self.summary = {
            "loss": total_loss.item() / max(samples, 1),
            "accuracy": right / max(samples, 1),
            "samples": samples,
        }
        return self.summary

    def by_class(self, names: list[str]) -> list[dict[str, Any]]:
        """A row for each class. A share of no images is left empty."""

        def share(part: int, whole: int) -> float | None:
            return round(part / whole, 6) if whole else None

        rows = []
        for name, (samples, guessed, right) in zip(
            names, self._class_counts.T.tolist(), strict=True
        ):
            rows.append(
                {
                    "class": name,
                    "samples": samples,
                    "correct": right,
                    "precision": share(right, guessed),
                    "recall": share(right, samples),
                    "f1": share(2 * right, samples + guessed),
                }
            )
        return rows
