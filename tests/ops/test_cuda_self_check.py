"""`auto` tries each compiled kernel before it trusts it. The emulator stands in for the GPU."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from prcn.ops import PRCConv2d, connectome_pool
from prcn.ops.backends import cuda_check, self_check
from prcn.ops.errors import BackendError
from tests.emulator import emulated_cuda
from tests.ops.cases import CASES, Case, check_conv, check_pool
from tests.ops.conftest import Target
from tests.ops.test_cuda_emulated import replacing

pytestmark = [pytest.mark.cuda_emulated, pytest.mark.filterwarnings("error::UserWarning")]
AUTO = Target("auto", "cpu")
CONV_KERNELS = ["conv_forward", "invert", "conv_input_gradient", "conv_filter_gradient"]


@pytest.fixture
def emulator():
    with emulated_cuda() as emulator:
        yield emulator


@pytest.fixture
def checks(monkeypatch):
    """The programs that were checked."""
    programs, find_problem = [], cuda_check.find_problem

    def counted(program, *rest):
        programs.append(program)
        return find_problem(program, *rest)

    monkeypatch.setattr(cuda_check, "find_problem", counted)
    return programs


def any_failed():
    return not all(self_check._passed.values())


def kernels_of(emulator, work):
    emulator.launches.clear()
    work()
    return [name for name, _ in emulator.launches]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_kernel_is_checked_once_and_then_used(emulator, checks, dtype):
    check_conv(Case(size=(4, 4)), AUTO, dtype)
    other_batch = Case(batch=2, size=(4, 4))
    assert kernels_of(emulator, lambda: check_conv(other_batch, AUTO, dtype)) == CONV_KERNELS
    for size in (4, 4), (3, 5):  # with and without wide loads
        check_pool(Case(size=size), AUTO, dtype)
    assert [program.name for program in checks] == ["conv", "pool", "pool"]


@pytest.mark.parametrize(
    "name", ["even kernel, same", "pointwise", "one pixel", "one channel", "kernel 7", "stride"]
)
def test_other_sound_kernels_pass(emulator, checks, name):
    check_conv(CASES[name], AUTO)
    assert len(checks) == 1 and not any_failed()


@pytest.mark.parametrize(
    ("check", "old", "new", "result"),
    [
        (check_conv, "value[r] = offset", "value[r] = 0", "output"),
        (check_conv, "!(value <= best)", "!(value < best)", "choice of winners"),
        (check_conv, "__syncthreads();\n\n  if (!exists", "if (!exists", "input gradient"),
        (check_conv, "output < first_output + run", "output < first_output + 1", "output"),
        (check_conv, "own[f][TAPS] += values", "own[f][TAPS] -= values", "bias gradient"),
        (check_pool, "sum[i] += best[i]", "sum[i] = best[i]", "output"),
        (check_pool, "winner.at[i] == slot ?", "winner.at[i] != slot ?", "input gradient"),
    ],
)
def test_a_planted_fault_gives_one_warning_and_the_right_values(emulator, check, old, new, result):
    emulator.edit_source = replacing(old, new)
    with pytest.warns(UserWarning, match=f"The {result} of .* differs") as caught:
        check(CASES["plain"], AUTO)
    assert len(caught) == 1 and any_failed()
    assert kernels_of(emulator, lambda: check(CASES["plain"], AUTO)) == []


def test_a_kernel_that_fails_to_run(emulator):
    emulator.edit_source = replacing("int out_w, int pad_top", "int out_w, i64 pad_top")
    with pytest.warns(UserWarning, match="did not run .*wrong arguments"):
        check_conv(CASES["plain"], AUTO)


def test_a_fault_in_one_program_leaves_the_others_in_use(emulator):
    emulator.edit_source = lambda source: source.replace("value[r] = offset", "value[r] = 0")
    with pytest.warns(UserWarning, match="self-check"):
        check_conv(CASES["plain"], AUTO)
    launched = kernels_of(emulator, lambda: check_pool(CASES["plain"], AUTO))
    assert launched[-2:] == ["pool_forward", "pool_backward"]


def break_the_compiler(emulator):
    def refuse(source):
        raise RuntimeError("Failed to find CUDA headers")

    emulator.edit_source = refuse


def test_without_a_compiler_every_case_is_right_after_one_warning(emulator):
    break_the_compiler(emulator)
    with pytest.warns(UserWarning, match=r"headers.*\[ctk\]") as caught:
        for case in CASES.values():
            check_conv(case, AUTO)
            check_pool(case, AUTO)
    assert len(caught) == 1
    with pytest.raises(BackendError, match="headers"):
        check_conv(CASES["plain"], Target("cuda", "cpu"))


def test_the_check_leaves_the_random_stream_alone(emulator, checks):
    layer, x = PRCConv2d(3, 3, 3, padding=1, G=4, CMP=2), torch.randn(3, 3, 7, 6)
    state = torch.get_rng_state()
    connectome_pool(layer(x), torch.arange(3), 3).sum().backward()
    assert len(checks) == 2 and torch.equal(torch.get_rng_state(), state)


def under(context):
    def run(layer, x):
        with context():
            return layer(x)

    return run


@pytest.mark.parametrize(
    "run",
    [
        under(torch.inference_mode),
        under(lambda: torch.device("meta")),
        under(lambda: torch.autocast("cpu")),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(x),
    ],
    ids=["inference mode", "default device", "autocast", "checkpoint", "compile"],
)
def test_a_first_use_inside_torchs_tools(emulator, checks, run):
    layer, x = PRCConv2d(3, 3, 3, padding=1, G=4, CMP=2), torch.randn(2, 3, 4, 4)
    out = run(layer, x)
    if out.requires_grad:
        out.sum().backward()
    assert len(checks) == 1 and not any_failed()


def test_no_check_runs_during_graph_capture(emulator, checks, monkeypatch):
    def work():
        check_conv(CASES["plain"], AUTO)

    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(cuda_check, "_is_capturing", lambda device: True)
        assert kernels_of(emulator, work) == [] and checks == []
    assert "Run the model once before the capture" in str(caught[0].message)
    work()
    monkeypatch.setattr(cuda_check, "_is_capturing", lambda device: True)
    assert kernels_of(emulator, work) == CONV_KERNELS and len(checks) == 1


def test_running_out_of_memory_is_no_verdict(emulator, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cuda_check, "find_problem", full)
        check_conv(CASES["plain"], AUTO)
    assert kernels_of(emulator, lambda: check_conv(CASES["plain"], AUTO))[-4:] == CONV_KERNELS
