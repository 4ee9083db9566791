"""What a model and its forward mean: how a batch is run, and how the outputs become a row for each sample.

A `Task` is made once, and every entry point reads it. To add a kind of forward, write a function that returns
`Forwarded` with a `Layout` of its own, as tokens.py does. Nothing here has to know of it.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...datasets import LABEL_KEYS, DatasetInfo, label_of
from ...scoring.criterion import Criterion, LossSums
from ...scoring.inputs import NO_LABEL, PADDING, Labels, as_tensor, classes_among, forward_hint, read_outputs
from ...scoring.metrics import Metric, read_metrics
from ...scoring.outputs import ScorePicker, is_plain_numbers, logits_in
from ...scoring.settings import Scoring
from ..batches import HALF_PRECISION, copy_batch, in_float32, is_pair, leaves, to_device
from ..options import Context, Forward, Options
from .randomness import DrawWatch
from .wrappers import Restricted, parameters_of, receiver_of, takes_only_any, unwrap

ROUNDING = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
_TF32_ROUNDING = 1e-2
_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "data", "features")


@dataclass(frozen=True)
class Task:
    """All that is settled about a model and its options before the first batch.

    The Lightning callback adapts it with `dataclasses.replace`.
    """

    model: nn.Module
    forward: Forward  # (model, batch) -> Forwarded, or a pair of outputs and targets
    move: Callable[[Any, torch.device | None], Any]  # puts a batch on the device
    scoring: Scoring  # the ks, the kind of outputs and the label to leave out
    criterion: Criterion
    metrics: tuple[Metric, ...]
    ranked_classes: int | None  # how many a Restricted model ranks
    keeps_inputs: bool  # the model gets the dataset's inputs as they are, so save_best may record the preprocessing
    keeps_outputs: bool  # the outputs that are scored are the model's own, so save_best may record their kind
    keeps_order: bool  # a batch's rows are its samples, in their order and with their labels
    precision: Context = nullcontext  # a framework's, around the forward and the criterion
    takes_device_batches: bool = True  # `move` does not mind a batch that is on the device already
    uses_labels: bool = True  # False for `predict`
    prints_remarks: bool = True  # False for a Validator, which says each once

    @property
    def may_read_model(self) -> bool:
        """Whether code of the user's runs after each forward, and so may read what the model has stored."""
        return self.criterion.may_read_model or any(metric.may_read_model for metric in self.metrics)

    @property
    def reads_whole_outputs(self) -> bool:
        """Whether a figure may come from more of the outputs than the rows that are ranked."""
        return bool(self.metrics) or self.criterion.is_own or not self.scoring.is_ranked


def task_of(model: nn.Module, options: Options) -> Task:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model to be a torch.nn.Module, got {type(model).__name__}")
    criterion = Criterion.of(options.criterion)
    is_default = options.forward is None
    kind = (criterion.output_kind or "auto") if options.outputs == "auto" else options.outputs
    if isinstance(model, Restricted) and is_default and kind != "auto":
        model, kind = model.told(kind), "logits"  # the stated kind is that of the model inside
    elif kind == "log_probs" and any(isinstance(module, Restricted) for module in model.modules()):
        kind = "logits"  # with some classes masked, they are no longer normalised
    scoring = Scoring.read(options.k, kind, _ignored_label(options.ignore_index, criterion))
    metrics = read_metrics(options.metrics, model, scoring.is_ranked)
    if not (scoring.is_ranked or metrics or criterion.function is not None):
        raise ValueError("k=None leaves out accuracy and loss, so it needs a criterion or metrics")
    restricted = unwrap(model)
    return Task(
        model=model,
        forward=default_forward if options.forward is None else options.forward,
        move=_move_inputs if is_default else to_device,
        scoring=scoring,
        criterion=criterion,
        metrics=metrics,
        ranked_classes=len(restricted.present) if isinstance(restricted, Restricted) else None,
        keeps_inputs=is_default,
        keeps_outputs=is_default,
        keeps_order=is_default,
    )


def _ignored_label(option: int | None, criterion: Criterion) -> int | None:
    """Return the label to leave out: the criterion's, unless the option says otherwise. -100 is the default of both."""
    if option is None or criterion.ignore_index in (None, PADDING, option):
        return option
    if option == PADDING:
        return criterion.ignore_index
    raise ValueError(
        f"ignore_index is {option}, but the criterion's is {criterion.ignore_index}; give both the label to leave out"
    )


class Outputs(NamedTuple):
    """One batch, once the model has run."""

    given: Any  # as the model returned them
    scores: Any  # the tensor of class scores among them
    targets: Any  # as the forward or `track` gave them


Form = Callable[[Outputs], tuple[Any, Any]]  # makes the two arguments of a criterion or a metric


@dataclass(frozen=True)
class Layout:
    """How outputs and targets become rows of class scores, each with one label.

    This base class gives a row for each sample. Subclasses give one for each token or pixel.
    """

    has_labels: ClassVar[bool] = True  # the targets are classes, of which `ignore_index` is left out

    def find_scores(self, given: Any, targets: Any, pick: ScorePicker) -> Any:
        return pick(given, targets)

    def settled(self, model: Any, first: Outputs) -> "Layout":
        """Return the layout with whatever the model and its first batch show filled in."""
        return self

    def to_rows(self, outputs: Outputs, ignore_index: int) -> tuple[Any, Any]:
        """Return the rows and their labels, with `ignore_index` as the label of padding."""
        return outputs.scores, outputs.targets

    def criterion_forms(self, call: Callable[[Any, Any], Any], first: Outputs, padding: int) -> list[Form]:
        """Return the ways in which training may call a criterion of the user's own, the likeliest first.

        `padding` is the label that the criterion leaves out.
        """
        return whole_forms(first, lambda targets: targets)

    def metric_forms(self, first: Outputs, ignore_index: int) -> list[Form]:
        """Return the ways in which a metric may take a batch: as a criterion does, or else as rows and classes."""
        return [*whole_forms(first, lambda targets: targets), partial(self.rows_and_classes, ignore_index=ignore_index)]

    def rows_and_classes(self, outputs: Outputs, ignore_index: int) -> tuple[Tensor, Tensor]:
        """Return the rows, or one number a sample if there is one output, with each label as a class index."""
        rows, labels = self.to_rows(outputs, ignore_index)
        rows = read_outputs(rows, labels)
        return rows.squeeze(1), Labels(ignore_index).read(labels, len(rows), classes_among(rows.shape[1]))


@dataclass(frozen=True)
class _Unranked(Layout):
    """Under `k=None`, outputs and targets of any form. Nothing is looked for in them but `logits`."""

    has_labels = False

    def find_scores(self, given: Any, targets: Any, pick: ScorePicker) -> Any:
        logits = logits_in(given)
        return given if logits is None else logits

    def metric_forms(self, first: Outputs, ignore_index: int) -> list[Form]:
        return whole_forms(first, lambda targets: targets)


def whole_forms(first: Outputs, labels_in: Callable[[Any], Any]) -> list[Form]:
    """Return the forms that keep each sample whole: the outputs as the model gave them, and then the scores alone."""
    forms: list[Form] = [
        lambda batch: (batch.given, labels_in(batch.targets)),
        lambda batch: (batch.scores, labels_in(batch.targets)),
    ]
    return forms[:1] if first.given is first.scores else forms


@dataclass(eq=False, slots=True)
class Forwarded:
    """What a forward returns. It carries its layout, so the forward means the same inside a lambda.

    It unpacks as a pair of rows and labels, for callers who want to go on from there.
    """

    model: Any  # whose very outputs are `given`. None where code of the user's has had them.
    given: Any
    targets: Any
    layout: Layout = Layout()

    def __iter__(self) -> Iterator[Any]:
        scores = self.layout.find_scores(self.given, self.targets, ScorePicker(self.model))
        outputs = Outputs(self.given, scores, self.targets)
        return iter(self.layout.settled(self.model, outputs).to_rows(outputs, PADDING))

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place]

    def __len__(self) -> int:
        return 2


class Scored(NamedTuple):
    """A batch that is ready for the totals."""

    rows: Any
    labels: Any
    outputs: Outputs
    layout: Layout
    batch_loss: Callable[[int], LossSums] | None  # takes the batch's size. Call it last: it may write to the outputs.


class PassPlan(NamedTuple):
    """Runs each batch as it is asked for."""

    scored: Iterator[Scored]
    is_fast: bool = False


def each_through(step: Callable[[Any], Scored], batches: Iterable[Any]) -> Iterator[Scored]:
    """Yield each batch once it has been run. `map` would take a StopIteration in the forward for the data's end."""
    for batch in batches:
        yield step(batch)


class Step:
    """Runs one batch: moves it, calls the forward in the right precision, and reads the outputs."""

    def __init__(
        self,
        task: Task,
        device: torch.device | None,
        autocast: torch.dtype | None,
        info: DatasetInfo,
        may_be_refilled: bool = True,
    ) -> None:
        """`may_be_refilled` says that the data may write its next batch into the memory of the last."""
        self.may_be_refilled = may_be_refilled
        self.task = task
        self.model = task.model
        self.device = device
        self.is_random = False  # whether the forward draws random numbers
        self._calls_to_watch = 2  # a lazy module draws its weights in the first, so a second has the last word
        self._autocast = autocast
        self.info = info
        self._reader = OutputReader(task, None if info.classes is None else len(info.classes), self.precision)

    def with_model(self, model: nn.Module) -> "Step":
        return Step(replace(self.task, model=model), self.device, self._autocast, self.info, self.may_be_refilled)

    def __call__(self, batch: Any) -> Scored:
        moved = self.move(batch)
        copies = _copies_in_flight(batch, self.device) if self.may_be_refilled else None
        scored = self.run(moved)
        if copies is not None:  # the data may refill its pinned buffer as soon as it is asked for the next batch
            copies.synchronize()
        return scored

    def move(self, batch: Any) -> Any:
        return self.task.move(batch, self.device)

    def run(self, moved: Any) -> Scored:
        draws = DrawWatch(device=self.device) if self._calls_to_watch else None
        with self.precision():
            forwarded = _run_forward(self.task.forward, self.model, moved)
        if draws is not None:
            self.is_random = draws.has_drawn()
            self._calls_to_watch = self._calls_to_watch - 1 if self.is_random else 0
        return self.read(moved, forwarded.given, forwarded)

    def read(self, moved: Any, given: Any, forwarded: Forwarded) -> Scored:
        """Read the outputs that the model has `given` for a batch."""
        scored = self._reader.read(given, forwarded.targets, forwarded.layout)
        may_check = self.info.checks and scored.layout.has_labels
        if may_check and _is_same_memory(scored.labels, label_of(moved)):  # else they may be renumbered
            self._check_classes(scored.rows)
        return scored

    def precision(self) -> AbstractContextManager[Any]:
        return self.task.precision() if self._autocast is None else self._precision_with_autocast()

    @contextmanager
    def _precision_with_autocast(self) -> Iterator[None]:
        with self.task.precision(), torch.autocast(self.device.type if self.device else "cpu", self._autocast):
            yield

    def rounding(self) -> float:
        """Return how far the precision that the model computes in may move an output, as a part of its size."""
        kind = "cpu" if self.device is None else self.device.type
        dtypes = {weight.dtype for weight in self.model.parameters()} | {torch.float32}
        with self.precision():
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                dtypes.add(torch.get_autocast_dtype(kind))
        rounding = max(allowed for dtype, allowed in ROUNDING.items() if dtype in dtypes)
        return max(rounding, _TF32_ROUNDING) if kind == "cuda" else rounding  # cuDNN convolves in TF32 by default

    def _check_classes(self, rows: Tensor) -> None:
        if rows.ndim == 2:
            for check in self.info.checks:
                check(classes_among(rows.shape[1]))


class OutputReader:
    """Turns the model's outputs into rows, for a pass or for `track`. What its first batch shows holds for the rest."""

    def __init__(self, task: Task, classes: int | None = None, precision: Context = nullcontext) -> None:
        """`classes` is how many the dataset lists."""
        self._task = task
        self._precision = precision
        self._pick = ScorePicker(task.model, classes)
        # Under a ranking, torch's cross-entropies are computed from the rows.
        criterion = task.criterion
        self._calls_criterion = criterion.is_own or (criterion.function is not None and not task.scoring.is_ranked)
        self._settled: dict[Layout, Layout] = {}
        self._criterion_forms: dict[Layout, Form] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputReader, (self._task,)  # the forms are lambdas, and the next batch shows them again

    def read(self, given: Any, targets: Any, layout: Layout) -> Scored:
        if not self._task.scoring.is_ranked and layout == Layout():
            layout = _Unranked()
        outputs = Outputs(given, layout.find_scores(given, targets, self._pick), targets)
        layout = self._settled.get(layout) or self._settle(layout, outputs)
        rows, labels = layout.to_rows(outputs, self._task.scoring.ignore_index)
        batch_loss = partial(self._batch_loss, outputs, layout) if self._calls_criterion else None
        return Scored(rows, labels, outputs, layout, batch_loss)

    def _settle(self, layout: Layout, first: Outputs) -> Layout:
        ignored = self._task.scoring.ignore_index
        if not layout.has_labels and ignored not in (PADDING, NO_LABEL, self._task.criterion.ignore_index):
            raise ValueError(
                f"under k=None the targets may be anything, so none is left out; give ignore_index={ignored} to your "
                "criterion or metrics instead"
            )
        self._settled[layout] = layout.settled(self._task.model, first)
        return self._settled[layout]

    def _batch_loss(self, outputs: Outputs, layout: Layout, size: int) -> LossSums:
        if layout in self._criterion_forms:
            return self._loss_in_form(self._criterion_forms[layout], outputs, size)
        ignored = self._task.criterion.ignore_index
        if not self._task.criterion.is_own and ignored is not None and layout.has_labels:
            forms: list[Form] = [partial(self._rows_as_ranked, layout, ignored)]
        else:
            forms = layout.criterion_forms(self._call_criterion, outputs, PADDING if ignored is None else ignored)
        # Outputs from under autocast may reach `track` after the block, where a loss with float32 weights fails.
        is_half = getattr(outputs.scores, "dtype", None) in HALF_PRECISION
        forms += [partial(_in_full_precision, form) for form in forms if is_half]
        errors = []
        for form in forms:
            try:
                loss = self._loss_in_form(form, outputs, size)
            except Exception as error:  # as when it wants the scores alone, and the model returns a tuple
                errors.append(error)
                continue
            self._criterion_forms[layout] = form
            return loss
        raise errors[-1] from errors[0] if len(errors) > 1 else None

    def _rows_as_ranked(self, layout: Layout, ignored: int, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Return the rows for one of torch's cross-entropies, with `ignored` wherever a ranking would leave one out."""
        rows, labels = layout.to_rows(outputs, self._task.scoring.ignore_index)
        labels = labels.long()
        return rows, labels.masked_fill((labels == self._task.scoring.ignore_index) | (labels == PADDING), ignored)

    def _loss_in_form(self, form: Form, outputs: Outputs, size: int) -> LossSums:
        given, targets = form(outputs)
        return self._task.criterion.batch_sums(self._call_criterion(given, targets), targets, size)

    def _call_criterion(self, given: Any, targets: Any) -> Any:
        targets = targets_on(device_of_outputs(given), targets)
        with self._precision():
            return self._task.criterion.function(given, targets)


def _in_full_precision(form: Form, outputs: Outputs) -> tuple[Any, Any]:
    given, targets = form(outputs)
    return in_float32(given), targets


def device_of_outputs(given: Any) -> torch.device | None:
    if isinstance(given, Tensor):
        return given.device
    return next((leaf.device for leaf in leaves(given) if isinstance(leaf, Tensor)), None)


def targets_on(device: torch.device | None, targets: Any) -> Any:
    """Return a copy of the targets on the device, with a list or an array of numbers as a tensor."""
    if isinstance(targets, Tensor):
        return to_device(targets.clone(), device)  # a copy, since the data may refill its pinned buffer
    if is_plain_numbers(targets):
        with suppress(TypeError):  # lists of several lengths
            targets = as_tensor(targets, "labels")
    return to_device(copy_batch(targets), device)


def layout_of(task: Task) -> Layout:
    """Find out which layout the forward gives, however it is wrapped, by running it with a stand-in for the model."""
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="cpu")
    with_any_key = defaultdict(lambda: tokens, input_ids=tokens, labels=tokens)
    for batch in (with_any_key, [tokens, tokens], tokens):
        with suppress(Exception):  # it takes batches of another form
            return _run_forward(task.forward, lambda *args, **kwargs: None, batch).layout
    return Layout()


def _run_forward(forward: Forward, model: Any, batch: Any) -> Forwarded:
    returned = forward(model, batch)
    if isinstance(returned, Forwarded):
        return returned
    if is_pair(returned):
        return Forwarded(None, *returned)
    raise TypeError(
        f"expected forward to return (outputs, targets), got {type(returned).__name__}. "
        + forward_hint("inputs, labels = batch\nreturn model(inputs), labels")
    )


def default_forward(model: nn.Module, batch: Any) -> Forwarded:
    """Call the model on a batch of any common form. It is the forward where the user gives none."""
    labels = labels_of(batch)
    return Forwarded(model, call(model, batch), labels)


def labels_of(batch: Any) -> Any:
    """Return the labels of a dict, or of `(inputs, labels)` and any names or paths after them."""
    if is_pair(batch):
        return batch[1]
    if isinstance(batch, Mapping):
        keys = [key for key in LABEL_KEYS if key in batch]
        if len(keys) != 1:
            raise _unclear(batch, f"exactly one of {', '.join(LABEL_KEYS)}")
        return batch[keys[0]]
    is_list = isinstance(batch, list | tuple)
    if is_list and len(batch) > 2 and all(isinstance(leaf, str | os.PathLike) for leaf in leaves(list(batch)[2:])):
        return batch[1]
    size = f" of {len(batch)} items" if is_list else ""
    raise TypeError(
        f"expected each batch to be (inputs, labels) or a dict, got a {type(batch).__name__}{size}. "
        + forward_hint(
            "inputs, labels = batch[0], batch[1]  # or their places in your batch\nreturn model(inputs), labels"
        )
    )


def call(model: Any, batch: Any) -> Any:
    """Call the model on the batch's inputs. It never sees the labels."""
    if isinstance(batch, list | tuple):
        return model(batch[0])
    return _call_with_dict(model, batch) if isinstance(batch, Mapping) else model(batch)


def _call_with_dict(model: Any, batch: Mapping[str, Any]) -> Any:
    """Pass by keyword the entries that the model's `forward` names. If there are none, pass the one input."""
    inputs = {key: item for key, item in batch.items() if key not in LABEL_KEYS}
    tensors = {key: item for key, item in inputs.items() if isinstance(item, Tensor)}
    parameters = parameters_of(receiver_of(model))
    named = {key: item for key, item in inputs.items() if key in parameters}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    has_all_it_needs = all(name in named for name, parameter in parameters.items() if _is_required(parameter))
    if has_all_it_needs and (named or takes_only_any(parameters)):
        return model(**(tensors | named if takes_any else named))
    keys = [key for key in _INPUT_KEYS if key in inputs] or list(tensors)
    if len(keys) != 1 or named:
        raise _unclear(batch, "one input, or keys that the model's forward() names")
    return model(inputs[keys[0]])


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD


def _unclear(batch: Mapping[str, Any], expected: str) -> TypeError:
    keys = list(batch) or ["inputs", "labels"]
    return TypeError(
        f"expected a dict batch to hold {expected}, got the keys {list(batch)}. "
        + forward_hint(f"return model(batch[{keys[0]!r}]), batch[{keys[-1]!r}]")
    )


def _move_inputs(batch: Any, device: torch.device | None) -> Any:
    """Move a batch, but leave a pair's labels on the host, where they are cheaper to check."""
    return (to_device(batch[0], device), batch[1]) if is_pair(batch) else to_device(batch, device)


def _copies_in_flight(batch: Any, device: torch.device | None) -> Any:
    """Return an event that marks the end of the batch's copies, if any of them goes on after `to` has returned."""
    if device is None or device.type != "cuda":
        return None
    if not any(isinstance(leaf, Tensor) and leaf.is_cpu and leaf.is_pinned() for leaf in leaves(batch)):
        return None
    return torch.cuda.current_stream(device).record_event()


def _is_same_memory(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.data_ptr() == b.data_ptr()
    return a is b
