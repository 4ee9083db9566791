"""`torchtopk eval`."""

import math
import os
import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from .. import Cache, Restricted, Validator, compare
from ..leaks import Leaks, find_leaks, name_of
from ..processes import rank
from ..questions import Question
from ..scoring.result import JSON_FORMAT, Result
from ..scoring.table import printable
from ..scoring.wording import counted
from ..sources.assumptions import check_order, doubt_about
from ..sources.images.image_set import ImageSet
from ..views.predictions import write_predictions
from ..views.report import write_report
from ..views.tables import Entry, Grouping, format_groups, format_ranking, format_result
from .data import Data, open_data, open_train
from .output import Output
from .subject import Subject
from .thresholds import check_ks, shortfalls
from .training import Training, training_of

_ABOUT = (
    "model", "weights", "data", "unlisted", "absent", "skipped", "preprocessing", "rotated", "classes", "ranked",
    "outputs", "device", "in training", "leaks",
)  # fmt: skip


class Run(NamedTuple):
    result: Result
    about: dict[str, str]
    data: Data
    spec: str  # its --data
    checkpoint: str | None
    groups: list[Any] | None  # of each item, under --group-by
    grouping: Grouping  # the same, unless all are in one group
    training: Training | None
    leaks: Leaks | None  # under --train
    doubt: Question | None  # about what was assumed, where the result is no better than chance
    is_tied: bool | None = None  # with the best of several checkpoints

    def to_dict(self) -> dict[str, Any]:
        skipped = getattr(self.data.dataset, "skipped", [])
        used: dict[str, Any] = {
            "checkpoint": self.checkpoint,
            "data": self.spec,
            "skipped": skipped,
            "about": self.about,
        }
        if self.groups is not None:
            used["groups"] = {str(group): part.to_dict() for group, part in self.result.by(self.groups).items()}
        if self.grouping.groups is not None:
            intervals = {str(k): list(self.result.interval(k, groups=self.groups)) for k in self.result.k}
            used |= {"interval": intervals, "interval_by": self.grouping.column}
        if self.training is not None:
            figures = {name: value if math.isfinite(value) else None for name, value in self.training.figures.items()}
            used["training"] = self.training._asdict() | {"figures": figures}
        if self.leaks is not None:
            used["leaks"] = [
                [name_of(self.leaks.data, own), name_of(self.leaks.train, other)] for own, other in self.leaks
            ]
        if self.is_tied is not None:
            used["tied_with_best"] = self.is_tied
        return self.result.to_dict() | used

    def shortfalls(self, args: Namespace) -> list[str]:
        return [
            f"{self.checkpoint or 'the model'} on {self.spec}: {one}"
            for one in shortfalls(self.result, args.fail_under)
        ]


def run_eval(args: Namespace) -> Output:
    specs = list(dict.fromkeys(args.data))
    jobs = [(spec, checkpoint) for spec in specs for checkpoint in args.checkpoints or [None]]
    if len(jobs) > 1 and (args.predictions or args.report):
        raise ValueError("--predictions and --report describe one checkpoint on one set; run the command once for each")
    check_ks(args.fail_under, args.k)
    for checkpoint in args.checkpoints:
        os.stat(checkpoint)  # a mistyped last name should not wait for the others to be scored
    if len(jobs) == 1:
        run = _score(args, *jobs[0], {})
        if run.doubt is not None:
            raise run.doubt
        return _output_of_one(run, args)

    runs, failures = [], {}
    searched: dict[Any, Leaks] = {}
    cache = Cache(_room_for_pixels()) if len(args.checkpoints) > 1 else None  # so that each image is decoded once
    for spec, checkpoint in jobs:
        try:
            runs.append(_score(args, spec, checkpoint, searched, cache))
        except Exception as error:  # the others' results are not to be lost
            if args.debug:
                raise
            failures[str(error)] = error
    failures |= {str(run.doubt): run.doubt for run in runs if run.doubt and not _is_borne_out(run, runs)}
    runs = [run for run in runs if run.doubt is None or _is_borne_out(run, runs)]
    if not runs and len(failures) == 1:
        raise failures.popitem()[1]
    runs.sort(key=lambda run: (specs.index(run.spec), _demerit(run.result)))
    runs = [_against_best(run, next(best for best in runs if best.spec == run.spec)) for run in runs]
    text = "\n\n\n".join(filter(None, (_format([run for run in runs if run.spec == spec], args) for spec in specs)))
    document = {"format": JSON_FORMAT, "results": [run.to_dict() for run in runs], "errors": list(failures)}
    return Output(
        text,
        document,
        failures=list(failures.values()),
        shortfalls=[one for run in runs for one in run.shortfalls(args)],
    )


def _is_borne_out(run: Run, runs: list[Run]) -> bool:
    """Whether another checkpoint does well on the same labels and inputs, so that this one is just a poor model."""
    good = (other for other in runs if other.spec == run.spec and not other.result.is_at_chance)
    return any(
        other.data.reading.outputs == run.data.reading.outputs
        and other.about.get("preprocessing") == run.about.get("preprocessing")
        for other in good
    )


def _against_best(run: Run, best: Run) -> Run:
    """Note whether the run's difference from the best could be noise."""
    if run is best:
        return run
    try:
        comparison = compare(best.result, run.result, best.result.k[0], groups=best.grouping.groups)
    except ValueError:  # their samples cannot be paired, as where the checkpoints number their classes differently
        return run
    return run._replace(is_tied=comparison.p_value >= 0.05)


def _room_for_pixels() -> int:
    """This process's share of a third of the memory, where the system says how much there is."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 12 << 30
    return memory // 3 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _output_of_one(run: Run, args: Namespace) -> Output:
    def write() -> None:
        if args.predictions:
            write_predictions(run.result, args.predictions, classes=run.data.names)
        if args.report:
            shown = {"dataset": run.data.dataset, "classes": run.data.names, "groups": run.groups}
            result = replace(run.result, _has_own_labels=False)  # they were matched to the model's classes
            write_report(result, args.report, about=run.about, leaks=run.leaks, **shown)

    return Output(_format([run], args), run.to_dict(), write, shortfalls=run.shortfalls(args))


def _format(runs: list[Run], args: Namespace) -> str:
    """Lay out the runs on one set as text."""
    if not runs:
        return ""
    is_alone = len(runs) == 1
    entries = [
        Entry(run.result, run.about, run.grouping, run.training and run.training.figures, run.is_tied) for run in runs
    ]
    differences = [
        printable(f"{run.checkpoint}: {run.training.difference}")
        for run in runs
        if run.training and run.training.difference
    ]
    tables = [*differences, format_result(entries[0]) if is_alone else format_ranking(entries)]
    for place, run in enumerate(runs, 1):
        if run.groups is not None:
            title = args.group_by if is_alone else f"#{place} {args.group_by}"
            tables.append(format_groups(title, run.result.by(run.groups)))
    return "\n\n".join(tables)


def _demerit(result: Result) -> tuple[float, float]:
    return -result.accuracy[result.k[0]], math.inf if math.isnan(result.loss) else result.loss


def _score(
    args: Namespace, spec: str, checkpoint: str | None, searched: dict[Any, Leaks], cache: Cache | None = None
) -> Run:
    """Score one checkpoint on one set. `searched` has the leaks that earlier runs have found."""
    subject = Subject(args, checkpoint)
    data = open_data(spec, args, subject)
    images = data.dataset if isinstance(data.dataset, ImageSet) else None
    present = set() if images is None else images.present_classes()
    groups = images.column(args.group_by) if images and args.group_by else None
    module = Restricted(subject.module, present) if args.only_present else subject.module
    train = open_train(args, subject, data) if args.train else None  # first, so that a wrong path does not wait
    validator = Validator(module, data.loader, k=args.k, distributed=True, cache=cache or False, **subject.options)
    validator.says_remarks = False  # they are in the table
    result = validator.run()
    check_order(result, data.reading)
    if len(data.names) == result.num_classes:  # the model's, to which the labels were matched
        result = replace(result, classes=data.names)

    if images is not None:
        subject.note_images(images)
    about = subject.about | {"outputs": str(result.outputs), "ranked": _ranked(result, len(present), args.only_present)}
    if result.fast:
        about["device"] += ", through the quicker copy of --fast"
    training = training_of(subject.model.training, result, data.dataset)
    if training is not None:
        about["in training"] = training.describe()
    leaks = None
    if train is not None and rank() == 0:
        key = spec, len(data.dataset)
        if key not in searched:
            searched[key] = find_leaks(data.dataset, train, None)
        leaks = searched[key]
        about["leaks"] = leaks.describe(result) if leaks else f"none, among {counted(len(train), 'training sample')}"
    is_trainings = training is not None and training.is_same_set and not training.difference
    doubt = None if is_trainings else doubt_about(result, data.reading, [*data.assumed, *subject.assumed])
    if training and training.difference and args.json == "-" and rank() == 0:  # otherwise it heads the table
        print(f"torchtopk: warning: {printable(str(checkpoint))}: {training.difference}", file=sys.stderr)
    if result.is_at_chance and doubt is None and not is_trainings and rank() == 0:
        print(
            f"torchtopk: warning: {printable(checkpoint or 'the model')} does no better than chance "
            f"(1 in {result.ranked_classes:,}). The labels or the preprocessing are the likely cause: "
            "check the class list, size, mean and std.",
            file=sys.stderr,
        )
    about = {name: about[name] for name in _ABOUT if name in about}
    grouping = Grouping(args.group_by, groups) if groups and len(set(groups)) > 1 else Grouping()
    return Run(result, about, data, spec, checkpoint, groups, grouping, training, leaks, doubt)


def _ranked(result: Result, present: int, is_restricted: bool) -> str:
    if is_restricted:
        return f"only the {present:,} classes present, of {result.num_classes:,}"
    if present in (0, result.num_classes):
        return f"all {result.num_classes:,} classes"
    return f"all {result.num_classes:,} classes; the data has {present:,} (--only-present ranks just those)"
