"""Real processes on loopback give the answer of one process."""

import copy
import sys

import pytest
import torch
from ranks_program import WEIGHTED, data, network, own_metrics
from support import ROOT, same_samples, torchrun
from torch import nn

from torchtopk import Validator, validate

pytestmark = pytest.mark.usefixtures("short_passes_pay")

GROUPS = [(1, "gloo"), (2, "gloo"), (3, "gloo")]
GROUPS += [pytest.param((n, "nccl"), marks=pytest.mark.hardware) for n in (1, 2) if torch.cuda.device_count() >= n]


@pytest.fixture(scope="module", params=GROUPS, ids=str)
def ranks(request, tmp_path_factory):
    (world, backend), folder = request.param, tmp_path_factory.mktemp("ranks")
    torchrun(world, ROOT / "tests/loop/ranks_program.py", folder, backend, timeout=400)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(world)]


def outcomes(ranks, name):
    found = [rank[name] for rank in ranks]
    assert not any(isinstance(one, str) for one in found), found
    return found


def skip_without(ranks, kind):
    if kind == "fsdp" and "'Stream' object has no attribute" in str(ranks[0]["train", "fsdp", 0]):
        pytest.skip("this torch cannot train with FSDP2 on a CPU")


def assert_as_one_process(results, size, model=None, indexed=True):
    expected = validate(model or nn.Identity(), data(size))
    for result in results:
        assert result.to_dict() == expected.to_dict() | {"loss": pytest.approx(expected.loss, abs=1e-5)}
        if indexed:
            assert torch.equal(result.samples.classes[result.samples.index.argsort()], expected.samples.classes)
        assert same_samples(result, results[0])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [1, 2, 11, 50])
@pytest.mark.parametrize("loader", ["sampler", "accelerate"])
def test_sharded_loaders(ranks, loader, size, shuffle):
    assert_as_one_process(outcomes(ranks, (loader, size, shuffle)), size)


@pytest.mark.parametrize(
    "name",
    ["whole set", "wrapped", "own sampler", "own subset", "one stream"]
    + [f"accelerate, {mode}" for mode in ("split", "dispatched", "seedable", "stateful", "stream", "sharded stream")],
)
def test_each_sample_counts_once(ranks, name):
    assert_as_one_process(outcomes(ranks, name), 11)


@pytest.mark.parametrize(
    ("name", "size"),
    [("own dataset", 12), ("own stream", 11), ("batches", 11), ("own iterator", 11), ("whole stream", 11)],
)
def test_data_that_the_user_divided(ranks, name, size):
    assert_as_one_process(outcomes(ranks, name), size, indexed=False)


def test_ranks_are_told_apart_by_their_data_not_their_outputs(ranks):
    assert {result.count for name in ("augmented", "other outputs") for result in outcomes(ranks, name)} == {11}
    assert {result.count for name in ("alike", "alike stream") for result in outcomes(ranks, name)} == {4 * len(ranks)}


def test_padding_is_not_counted(ranks):
    assert {result.accuracy[1] for result in outcomes(ranks, "one right")} == {1 / 11}
    assert {result.count for result in outcomes(ranks, "tokens")} == {22}


def test_a_dropped_tail_is_counted(ranks):
    for name, size, lost in (
        ("sampler drops", 11, [0, 1, 2]),
        ("loader drops", 11, [2, 0, 2]),
        ("accelerate drops", 50, [2, 2, 14]),
    ):
        assert {(one.count + one.left_out, one.left_out) for one in outcomes(ranks, name)} == {
            (size, lost[len(ranks) - 1])
        }


def test_no_samples_on_any_rank_is_an_error(ranks):
    assert all(rank["nothing"].startswith("ValueError: there are no samples") for rank in ranks)


def test_the_cache_follows_a_reshuffled_sampler(ranks):
    for results in zip(*outcomes(ranks, "cached"), strict=True):
        assert_as_one_process(results, 11)


def test_without_merging_there_is_no_collective(ranks):
    several = len(ranks) > 1
    result, collectives = outcomes(ranks[:1], "rank 0 alone")[0]
    assert (result.count, collectives, "rank 0's data only" in str(result)) == (11, {}, several)
    for rank, (result, collectives) in enumerate(outcomes(ranks, "never")):
        assert (result.count, collectives, result.rank) == (-(-11 // len(ranks)), {}, rank if several else None)


@pytest.mark.parametrize("distributed", [False, "auto"])
def test_ranks_that_validate_alone_write_their_own_files_and_leave_a_shared_one_to_the_first(ranks, distributed):
    assert outcomes(ranks, ("own file", distributed))[0] == {f"fold{rank}.pt": rank for rank in range(len(ranks))}
    assert outcomes(ranks, ("one file", distributed))[0] == {"best.pt": 0}


def test_the_collectives_do_not_grow_with_the_data(ranks):
    few, many = (outcomes(ranks, ("collectives", size))[0][1] for size in (3, 50))
    assert few == many and bool(few) == (len(ranks) > 1)


@pytest.mark.parametrize("dispatch", [False, True])
def test_accelerate_over_streams_and_under_wrappers(ranks, dispatch):
    for name in (("bar", dispatch), ("hub", 1, dispatch), ("hub", 3, dispatch), ("wrapper", dispatch)):
        assert_as_one_process(outcomes(ranks, name), 50, indexed=name[0] == "bar")
    results, shares = zip(*outcomes(ranks, ("shares", dispatch)), strict=True)
    assert_as_one_process(results, 50)
    assert max(shares) - min(shares) <= 4


@pytest.mark.parametrize("name", ["stock criterion", "own criterion"])
def test_measures_the_criterion_and_groups_are_exact(ranks, name):
    inputs, labels = data(11).tensors
    expected, groups = validate(nn.Identity(), [(inputs[:, :2], labels % 2)], criterion=WEIGHTED), list("abcabcaaacc")
    if name == "own criterion":
        expected = validate(nn.Identity(), [(inputs[:, :2], labels % 2)], criterion=nn.CrossEntropyLoss())
    for result, tracked in outcomes(ranks, name):
        assert result.metrics() == pytest.approx(expected.metrics())
        assert result.by(groups)["c"].metrics() == pytest.approx(expected.by(groups)["c"].metrics())
        assert tracked == pytest.approx(expected.criterion)


def test_padding_is_found_where_there_are_no_labels(ranks):
    assert {one.count for one in outcomes(ranks, "wrapped tokens")} == {22}


def test_padding_that_cannot_be_found_is_reported(ranks):
    padded = -11 % len(ranks)
    assert {(one.count, one.repeated) for one in outcomes(ranks, "wrapped, reversed")} == {(11 + padded, padded)}


@pytest.mark.parametrize(("name", "size"), [("sums", 11), ("sums, one sample", 1), ("sums, whole set", 11)])
def test_sums_merge(ranks, name, size):
    expected = validate(nn.Identity(), data(size))
    for result in outcomes(ranks, name):
        assert result.to_dict() == expected.to_dict() | {"loss": pytest.approx(expected.loss)}
        assert result.per_class() == expected.per_class()


def test_data_that_cannot_show_whether_it_is_the_same_needs_an_option(ranks):
    for rank in ranks[: len(ranks) - 1]:
        assert "distributed='replicated'" in rank["own generator", True]
    assert {result.count for result in outcomes(ranks, ("own generator", "replicated"))} == {11}
    assert {result.count for result in outcomes(ranks, ("own generator", "divided"))} == {11 * len(ranks)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_large_buffer_is_copied_once(ranks):
    for rank, (copies, seen, after) in enumerate(outcomes(ranks, "large buffer")):
        assert copies < 1.7 and seen == {0} and after == rank


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("kind", ["ddp", "compiled", "fsdp", "fsdp1"])
def test_wrapped_models_score_with_rank_0s_buffers_and_train_on_undisturbed(ranks, kind, size):
    skip_without(ranks, kind)
    states, passes, histories, saved = zip(*outcomes(ranks, ("train", kind, size)), strict=True)
    torch.testing.assert_close(states, [state for state, *_ in outcomes(ranks, ("train", kind, 0))], rtol=0, atol=0)
    assert len(histories[0]) == 2 and all(history == histories[0] for history in histories)
    (best := network()).load_state_dict(saved[-1])
    assert validate(best, data(size)).loss == pytest.approx(min(row["loss"] for row in histories[0]))
    for one_pass in zip(*passes, strict=True):
        model = network()
        model.load_state_dict(dict(zip(model.state_dict(), one_pass[0][1], strict=True)))
        assert_as_one_process([result for result, _ in one_pass], size, model)


@pytest.mark.parametrize(("fault", "cause"), [("load", "disk on fire"), ("label", "label 77")])
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp1"])
def test_all_ranks_raise_when_one_fails(ranks, kind, fault, cause):
    skip_without(ranks, kind)
    for rank in ranks:
        assert cause in rank["fails", kind, fault]
        assert len(ranks) == 1 or f"on rank {len(ranks) - 1}" in rank["fails", kind, fault]


def test_all_ranks_raise_when_the_context_fails_on_one(ranks):
    for rank in ranks:
        for moment in ("entering", "leaving"):
            assert "no room" in rank["context fails", moment]
            assert (
                len(ranks) == 1
                or f"RankFailed: validation failed on rank {len(ranks) - 1}" in rank["context fails", moment]
            )


def test_a_replicated_stream_counts_each_sample_once_however_the_ranks_read_it(ranks):
    assert_as_one_process(outcomes(ranks, "replicated, self-dividing"), 11, indexed=False)
    assert {result.count for result in outcomes(ranks, "replicated, augmented")} == {11}


def test_data_parallel(real_device):
    model = network().to(real_device)
    wrapped = nn.DataParallel(copy.deepcopy(model))
    assert same_samples(validate(wrapped, data(11), fast=True), validate(model, data(11)), 1e-5)


@pytest.mark.parametrize("fast", [False, True])
def test_a_compiled_model_is_not_compiled_again_each_pass(real_device, fast):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(network().to(real_device), backend=lambda graph, inputs: graphs.append(graph) or graph)
    validator, counts = Validator(model, data(70), every=1, fast=fast), []
    for _ in range(4):
        model(torch.randn(4, 6, device=real_device)).sum().backward()
        validator.step()
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def fed_by_hand(size):
    """The figures of `own_metrics` on the whole set, without the package."""
    figures = {}
    for name, metric in own_metrics().items():
        if hasattr(metric, "update"):
            metric.reset()
            metric.update(*data(size).tensors)
        value = metric.compute() if hasattr(metric, "update") else metric(*data(size).tensors)
        figures |= {f"{name}_{key}": one for key, one in value.items()} if isinstance(value, dict) else {name: value}
    return {name: float(value) for name, value in figures.items()}


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")
@pytest.mark.parametrize("name, size", [(("metrics", 1), 1), (("metrics", 11), 11), ("metrics, whole set", 11)])
def test_metrics_get_each_sample_once_on_every_rank(ranks, name, size):
    expected = fed_by_hand(size)
    for result in [*outcomes(ranks, name), ranks[0]["metrics, rank 0 alone"]][: len(ranks) + (size == 11)]:
        assert {key: result.metrics()[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_pass_without_a_ranking_is_exact_and_gives_every_rank_one_history(ranks):
    columns = data(11).tensors[0][:, :2].T
    expected = {"criterion": nn.functional.mse_loss(*columns).item(), "pearson": columns.corrcoef()[0, 1].item()}
    for result, history in outcomes(ranks, "regression"):
        assert result.metrics() == pytest.approx(expected, rel=1e-5) and result.count == 11
        assert history == ranks[0]["regression"][1]


@pytest.mark.parametrize("name", ["short pass", "short pass, accelerate"])
def test_a_short_pass_is_fair_across_the_ranks(ranks, name):
    for result in outcomes(ranks, name):
        assert result.samples.target.bincount().tolist() == [len(ranks)] * 6
        assert result.left_out == 120 - 6 * len(ranks)
