"""What the recorder keeps, and what the judge makes of it, on ops that are Python functions."""

import importlib
import random
import weakref

import msgspec
import pytest

from tests.tune.conftest import Op

SCHEMA = "toy::f(Tensor(a!) out, Tensor x) -> ()"


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def judged(bench, out, x, a, b, **check):
    service, op = bench(), Op(SCHEMA)
    service.call(op, out, x)
    return service.verdict(op, a, b, **check)


def writing(function):
    def kernel(out, x):
        out.copy_(function(x))

    return kernel


def test_a_warm_up_proves_nothing_and_gives_way_to_real_data(bench, torch):
    service, op, out = bench(), Op(SCHEMA), torch.zeros(8, 64)
    twice, thrice = writing(lambda x: 2 * x), writing(lambda x: 3 * x)
    for _ in range(64):
        service.call(op, out, torch.zeros(8, 64))
    assert service.verdict(op, twice, thrice).result == "unproven"
    for _ in range(50):
        service.call(op, out, torch.randn(8, 64))
    assert service.verdict(op, twice, thrice).result == "wrong"
    (call,) = service.calls()
    assert call.count == 114 and 56 <= call.dummies <= 64


def test_the_largest_indices_are_kept(bench, torch):
    service, op = bench(), Op(SCHEMA)
    for start in range(0, 8192, 64):
        service.call(op, torch.zeros(64), torch.arange(start, start + 64))
    assert service.verdict(op, writing(lambda x: x), writing(lambda x: x & 4095)).result == "wrong"


def test_no_op_crowds_out_another(bench, torch):
    service, growing, other = bench(), Op("toy::attend(Tensor x, int length) -> ()"), Op(SCHEMA)
    for length in range(1, 1001):
        service.call(growing, torch.randn(length), length)
    for _ in range(5000):
        service.call(other, torch.zeros(4), torch.randn(4))
    calls = service.calls()
    counts = {op: sum(call.count for call in calls if call.op == op) for op in ("toy::attend", "toy::f")}
    assert counts == {"toy::attend": 1000, "toy::f": 5000} and len(calls) < 100
    assert not any(call.lacks for call in calls)


def test_a_cache_beyond_the_limit_is_judged_and_a_weight_is_kept_once(bench, torch, monkeypatch):
    monkeypatch.setattr("replay_judge.PART", 1 << 18)  # So that a small cache has several parts too.
    service = bench(limit=2e6)
    op = Op("toy::store(Tensor(a!) cache, Tensor key, Tensor slots, Tensor weight) -> ()")
    cache, weight = torch.randn(512, 16, 64), torch.randn(25_000)
    for tokens in range(20, 22):
        service.call(op, cache, torch.randn(tokens, 64), torch.randperm(8192)[:tokens], weight)
    spans = [call.spans for call in service.calls()]
    assert len({each[3].file for each in spans}) == 1 and spans[0][3].period == 100_000
    assert sum(path.stat().st_size for path in (service.folder / "data").iterdir()) < 2e6

    def store(offsets):
        return lambda cache, key, slots, weight: cache.index_put_((slots // 16, offsets(slots) % 16), key)

    right, wrong = store(lambda slots: slots), store(lambda slots: torch.arange(len(slots)))
    assert [service.verdict(op, right, b).result for b in (right, wrong)] == ["same", "wrong"]


def test_a_mask_or_an_outlier_hides_nothing(bench, torch):
    logits = torch.randn(4, 256)
    logits[:, 20:] = torch.finfo(torch.float32).min
    copy, garbage = writing(lambda x: x), writing(lambda x: torch.where(x > -1e9, 12345, x))
    assert judged(bench, torch.zeros(4, 256), logits, copy, garbage).result == "wrong"
    states = torch.randn(2, 4096).half()
    states[:, 7] = 8000
    assert judged(bench, states * 0, states, copy, writing(lambda x: x * (x > 100))).result == "wrong"


def test_a_bias_is_not_rounding(bench, torch):
    def norm(summed):
        return writing(lambda x: x.float() * (x.float()[:, :summed].square().sum(-1, True) / 4096).rsqrt())

    x = torch.randn(4, 4096).bfloat16()
    found = judged(bench, x * 0, x, norm(4096), norm(3840))
    assert found.result == "wrong" and "too large by 3" in found.detail
    assert judged(bench, x * 0, x, norm(4096), norm(3840), tolerance=0.3).result == "close"


def test_an_order_that_varies_excuses_only_another_order(bench, torch):
    shuffled = writing(lambda x: torch.tensor(random.sample(range(64), 64)))
    out, x = torch.zeros(64, dtype=torch.int32), torch.randn(64)
    assert judged(bench, out, x, shuffled, writing(lambda x: x * 0)).result == "wrong"
    assert judged(bench, out, x, shuffled, shuffled).result == "close"
    arbitrary = writing(lambda x: torch.tensor(random.choices(range(64), k=64)))
    assert judged(bench, out, x, arbitrary, arbitrary).result == "unproven"


def test_a_result_that_is_all_nan_shows_nothing(bench, torch):
    negative, root = -1 - torch.rand(64), writing(lambda x: x.sqrt())
    assert (
        judged(bench, torch.zeros(64), negative, root, writing(lambda x: x.sqrt() * 2)).result == "unproven"
    )


def test_a_result_that_is_kept_by_address_is_wrong(bench, torch):
    kept = {}
    cached = writing(lambda x: kept.setdefault(x.data_ptr(), x * 2))
    found = judged(bench, torch.zeros(64), torch.randn(64), writing(lambda x: x * 2), cached)
    assert found.result == "wrong" and "stays as it was" in found.detail


def test_other_strides_are_wrong(bench, torch):
    service, op = bench(), Op("toy::g(Tensor x) -> Tensor")
    service.call(op, torch.randn(8, 8))
    assert "strides" in service.verdict(op, lambda x: x * 2, lambda x: (x * 2).t().contiguous().t()).detail


def test_an_output_that_is_read_gets_no_poison(bench, torch):
    def running(maximum):
        return lambda out, x: out.copy_(maximum(out, x.abs()))

    assert (
        judged(bench, torch.zeros(64), torch.randn(64), running(torch.fmax), running(torch.maximum)).result
        == "same"
    )


def test_scratch_is_no_result(bench, torch):
    service, op = bench(), Op("toy::h(Tensor(a!) out, Tensor(b!) partial, Tensor x) -> ()")
    service.call(op, torch.zeros(64), torch.zeros(64), torch.randn(64))

    def through(share):
        return lambda out, partial, x: out.copy_(partial.copy_(x * share) / share)

    results = [
        service.verdict(op, through(1), through(2), scratch=names).result for names in ([], ["partial"])
    ]
    assert results == ["wrong", "same"]


def test_rows_that_differ_only_in_their_rounding_are_a_warm_up(bench, torch):
    service, op = bench(), Op("toy::f(Tensor(a!) out, Tensor x) -> ()")
    dummy = (torch.randn(256) + torch.randn(8, 256) / 500).bfloat16()
    right, wrong = writing(lambda x: x), writing(lambda x: x[:1])
    service.call(op, torch.empty_like(dummy), dummy)
    assert service.verdict(op, right, right).result == "unproven"
    service.call(op, torch.empty_like(dummy), torch.randn_like(dummy))
    assert service.verdict(op, right, wrong).result == "wrong"


def test_the_sizes_of_a_warm_up_have_no_weight(bench, torch):
    service, op = bench(), Op(SCHEMA)
    for x in (torch.zeros(8, 64), torch.zeros(4, 64), *torch.randn(3, 4, 64)):
        service.call(op, torch.zeros_like(x), x)
    assert [call.count - call.dummies for call in service.calls()] in ([0, 3], [3, 0])


def test_a_replay_holds_about_three_times_a_calls_bytes(bench, torch, monkeypatch):
    from ops_watch import profiled

    monkeypatch.setattr("replay_judge.PART", 1 << 15)
    service, op, x = bench(), Op("toy::f(Tensor(a!) x) -> ()"), torch.randn(1024, 1024)
    service.call(op, x)
    a, b, found = (lambda x: x.div_(3)), (lambda x: x.mul_(1 / 3)), []
    held = profiled(lambda: found.append(service.verdict(op, a, b)), int, x.device)["held"]
    assert found[0].result == "close" and 3 < held / x.nbytes < 3.5


def test_a_kept_call_is_read_again_once_a_kernel_has_strayed_into_it(bench, torch):
    service, x = bench(), torch.randn(8, 64)
    service.call(Op(SCHEMA), torch.zeros(8, 64), x)
    (call,) = msgspec.to_builtins(service.calls())
    kept = importlib.import_module("replay_memory").KeptCalls()

    def placed():
        return kept.placed(call, service.folder / "data", torch.device("cpu"), keep=True)

    first = placed()
    assert placed() is first
    first.views[1].of(first.start)[3, 5] += 1
    assert torch.equal(placed().views[1].of(placed().start), x)


def test_an_array_that_a_function_returns_lives_as_long_as_its_result(bench, torch):
    numpy, made = importlib.import_module("numpy"), []

    def counting():
        array = numpy.arange(4096)
        made.append(weakref.ref(array))
        return array[1:]

    results = importlib.import_module("function_replay").Function(counting, 0)()
    assert made[0]() is not None and torch.equal(results["the result"], torch.arange(1, 4096))
    del results
    assert made[0]() is None


def verdict_on_functions(bench, a, b, x):
    function = importlib.import_module("function_replay").Function
    service, op = bench(), Op("toy::g(Tensor x) -> Tensor")
    service.call(op, x)
    return service.verdict(op, function(a, 1), function(b, 1)).result


@pytest.mark.parametrize("beside", ["32", "'mode'", "0.125", "x.abs().max().clamp(min=1e-5)"])
def test_a_single_value_beside_an_array_does_not_make_a_warm_up_a_proof(bench, torch, beside):
    twice, thrice = (eval(f"lambda x: ({factor} * x, {beside})") for factor in (2, 3))
    assert verdict_on_functions(bench, twice, thrice, torch.zeros(8, 64)) == "unproven"
    assert verdict_on_functions(bench, twice, twice, torch.randn(8, 64)) == "same"


def test_a_plain_value_beside_a_result_that_is_all_nan_shows_nothing(bench, torch):
    root, doubled = (lambda x: (x.sqrt(), 32)), (lambda x: (x.sqrt() * 2, 32))
    assert verdict_on_functions(bench, root, doubled, -1 - torch.rand(64)) == "unproven"


def test_a_none_among_a_function_s_results_must_stay(bench, torch):
    x = torch.randn(8, 64)
    assert verdict_on_functions(bench, lambda x: (2 * x, None), lambda x: (x + x, None), x) == "same"
    assert verdict_on_functions(bench, lambda x: (2 * x, None), lambda x: (x + x,), x) == "wrong"
    assert verdict_on_functions(bench, lambda x: {"out": x, "lse": None}, lambda x: {"out": x}, x) == "wrong"
    assert verdict_on_functions(bench, lambda x: None, lambda x: None, x) == "unproven"


def test_a_result_must_be_new_memory_if_a_s_is(bench, torch):
    x, workspace = torch.randn(8, 64), torch.empty(8, 64)

    def in_workspace(x):
        return workspace.copy_(x)

    for reusing in (in_workspace, lambda x: x):
        assert verdict_on_functions(bench, lambda x: x.clone(), reusing, x) == "wrong"
        assert verdict_on_functions(bench, reusing, reusing, x) == "same"
        assert verdict_on_functions(bench, reusing, lambda x: x.clone(), x) == "same"


def test_a_wrong_number_is_named_without_an_index(bench, torch):
    judging = importlib.import_module("replay_judge")
    found = judging.compare("the cost", torch.tensor(2.0), torch.tensor(1.0), judging.Leeway(None))
    assert found.detail == "the cost is 2, not 1"
