"""`torchtopk eval`."""

import math
import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from ..loop.distributed.collectives import rank
from ..loop.model.restrict import Restricted
from ..loop.validate import validate
from ..scoring.result import JSON_FORMAT, Result
from ..sources.images import ImageSet
from ..views.predictions import write_predictions
from ..views.report import write_report
from ..views.tables import format_ranking, format_result
from .data import Data, open_data
from .output import Output
from .subject import Subject

_ORDER = ("model", "weights", "data", "skipped", "preprocessing", "classes", "ranked", "outputs", "device")


class Scored(NamedTuple):
    result: Result
    about: dict[str, str]
    data: Data
    checkpoint: str | None

    def to_dict(self) -> dict[str, Any]:
        skipped = getattr(self.data.dataset, "skipped", [])
        return self.result.to_dict() | {"checkpoint": self.checkpoint, "skipped": skipped, "about": self.about}


def run_eval(args: Namespace) -> Output:
    if len(args.checkpoints) > 1 and (args.predictions or args.report):
        raise ValueError("--predictions and --report describe one checkpoint; run the command once for each")
    for checkpoint in args.checkpoints:
        open(checkpoint, "rb").close()  # a mistyped last name should not wait for the others to be scored
    runs = [_score(args, checkpoint) for checkpoint in args.checkpoints or [None]]
    if len(runs) > 1:
        runs.sort(key=lambda run: _merit(run.result), reverse=True)
        text = format_ranking([(run.result, run.about) for run in runs])
        return Output(text, {"format": JSON_FORMAT, "results": [run.to_dict() for run in runs]})
    result, about, data, _ = runs[0]

    def write() -> None:
        if args.predictions:
            write_predictions(result, args.predictions, classes=data.names)
        if args.report:
            write_report(result, args.report, dataset=data.dataset, classes=data.names, about=about)

    return Output(format_result(result, about), runs[0].to_dict(), write)


def _merit(result: Result) -> tuple[float, ...]:
    return result.accuracy[result.k[0]], -math.inf if math.isnan(result.loss) else -result.loss


def _score(args: Namespace, checkpoint: str | None) -> Scored:
    subject = Subject(args, checkpoint)
    data, module, about = open_data(args, subject), subject.module, subject.about
    images = data.dataset if isinstance(data.dataset, ImageSet) else None
    present: set[int] = set()
    if images is not None:
        present = {one for accepted in images.label_sets or [images.targets] for one in accepted}
        if args.skip_broken:
            about["skipped"] = f"{len(images.skipped):,} broken image{'s' * (len(images.skipped) != 1)}"
    if args.only_present:
        module = Restricted(module, present)
    result = validate(module, data.loader, k=args.k, distributed=True, **subject.options)
    result = replace(result, left_out=result.left_out + data.left_out)

    ranked = len(present) if args.only_present else result.num_classes
    about["outputs"] = result.outputs
    if result.fast:
        about["device"] += ", through the quicker copy of --fast"
    if args.only_present:
        about["ranked"] = f"only the {ranked:,} classes present, of {result.num_classes:,}"
    else:
        partly = f"; the data has {len(present):,} (--only-present ranks just those)"
        about["ranked"] = f"all {ranked:,} classes" + partly * (0 < len(present) < ranked)
    # On a handful of images even a good score has chance in its interval.
    if result.interval(1)[0] <= 1 / ranked and result.hits(1).sum() < 0.6 * result.count and rank() == 0:
        print(
            f"torchtopk: warning: {checkpoint or 'the model'} does no better than chance (1 in {ranked:,}). "
            "The labels or the preprocessing are the likely cause: check the class list, size, mean and std.",
            file=sys.stderr,
        )
    return Scored(result, {name: about[name] for name in _ORDER if name in about}, data, checkpoint)
