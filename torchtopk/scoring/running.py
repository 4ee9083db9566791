"""A Tally for training batches: it keeps a few sums in place of the samples, so it never grows."""

import torch
from torch import Tensor

from .scores import KINDS, Scores, recognise
from .tally import Tally


class RunningTally(Tally):
    """Sums, in this order: samples, rows against log_probs, rows against probs, loss as each kind, hits at each k."""

    def reset(self) -> None:
        super().reset()
        self._sums = torch.zeros(3 + len(KINDS) + len(self.k), dtype=torch.float64, device="cpu")

    def sums(self) -> Tensor:
        self._flush()
        self._labels.check()
        return self._sums.cpu()

    def add(self, sums: Tensor) -> None:
        self._sums = self._sums.to(sums.device, non_blocking=sums.is_cuda) + sums

    def figures(self, sums: Tensor) -> dict[str, float | None]:
        """Mean loss and top-k accuracy from `sums`, which may be added up over processes. None with no samples."""
        count, not_log_probs, not_probs, *rest = sums.tolist()
        loss = rest[KINDS.index(recognise(self.outputs, not_log_probs > 0, not_probs > 0))]
        totals = {"loss": loss} | {f"top{k}": hits for k, hits in zip(self.k, rest[len(KINDS) :], strict=True)}
        return {name: total / count if count else None for name, total in totals.items()}

    def _count(self, rows: int) -> None:
        """There is no limit on rows that are not kept."""

    def _keep(self, scores: Scores) -> None:
        kept = scores.target != self.ignore_index
        hit = scores.ranked() == scores.target[:, None]
        columns = [kept, scores.not_log_probs, scores.not_probs]
        columns += [scores.losses(kind) for kind in KINDS] + [hit[:, :k].any(1) for k in self.k]
        table = torch.stack(columns).masked_fill(~kept, 0)
        self.add((table.cpu() if table.is_mps else table).sum(1, dtype=torch.float64))  # MPS has no float64
