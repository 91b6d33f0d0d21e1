"""Every setting of torch that can change a time or a result reaches the worker as it was set."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.config
from torch import backends

import stepbench as sb
from stepbench.jobs import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.timing import flags
from stepbench.workloads import checks

# The setters in torch._C that a worker does without, by the reason.
NOT_CARRIED = {
    "they change one object, and no process": r"conj|neg|storage_|tensor_metadata|value_trace"
    r"|_on_mutable_data_ptr|thread_name|worker_|generator_metaclass|CheckpointPool|MemoryMetadata",
    "they belong to torch's own tracing and dispatching": r"dispatch|trac(er|ing)_|onnx|fwd_grad"
    r"|torch_function|only_lift|cached_tensors|graph_exec_group|dtensor|stale_capture|grad_layout",
    "they only warn, log or print": r"[wW]arn|logg|print_stack|string_table|fallback_mode|vital"
    r"|sync_debug|utf8",
    "they tune TorchScript's inside, or a fuser that is gone": r"_debug_|nvfuser|_jit_set_te_"
    r"|texpr_(dyn|red|set)|emit_hooks|inline_every|bailout|symbolic_shapes",
    "only changing them reads them": r"_jit_set_(autocast_mode|fusion_strategy|profiling)",
    "reading them opens a GPU; a workload names its device": r"[Dd]evice|Stream|MemoryFraction"
    r"|WorkspaceSize|tunableop_set",
    "they are other names of what is carried, or of devices that we lack": r"default_tensor_type"
    r"|default_dtype|autocast_(cpu|gpu|ipu|xla)|mobile|_setenv|(cublas|cudnn)_allow_tf32",
}
BY_OTHER_CODE = r"_reduced_precision_reduction|_preferred_backend|deterministic_algorithms"
BY_OTHER_CODE += r"|precision(_setter)?$|sdp_priority|^set_(anomaly|autocast|flush|num_threads)"


def test_each_of_torchs_setters_is_carried_or_left_out_for_a_reason():
    carried = {both.format("set") for both in flags.IN_C.values()}
    carried |= {put for _, put in flags.IN_C_APART.values()}
    setters = {name for name in dir(torch._C) if re.search(r"(^|_)set(_|[A-Z])", name)}
    known = "|".join([*NOT_CARRIED.values(), BY_OTHER_CODE])
    assert len(setters) > 80
    assert {name for name in setters - carried if not re.search(known, name)} == set()


def in_worker(function):
    with Worker() as worker:
        return worker.call(remote.case.value, pack(function, {}), timeout=60)


def test_every_switch_arrives_when_all_are_turned():
    before = flags.read()
    for name, value in before.items():
        if type(value) is bool and name not in ("opt_einsum", "cpu_fp16_reduction"):
            flags.apply({name: not value})
    turned = flags.read()
    assert sum(turned[name] != before[name] for name in before) > 25
    assert in_worker(flags.read) | {"threads": turned["threads"]} == turned


def as_torch_tells():
    def older(getter):
        try:
            return getter()
        except RuntimeError:
            return "raises"

    newer = backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    newer += backends.mkldnn.matmul, backends.mkldnn.conv
    return [
        older(torch.get_float32_matmul_precision),
        older(lambda: backends.cuda.matmul.allow_tf32),
        older(lambda: backends.cudnn.allow_tf32),
        [each.fp32_precision == "tf32" for each in newer],
        [each.fp32_precision == "bf16" for each in newer],
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.is_anomaly_check_nan_enabled(),
        backends.cuda.preferred_blas_library().name,
        backends.cuda.preferred_linalg_library().name,
        torch.get_autocast_dtype("cuda"),
        torch._dynamo.eval_frame._stance.stance,
    ]


WAYS = {
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "older": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "older, off": partial(setattr, backends.cudnn, "allow_tf32", False),
    "newer": partial(setattr, backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, off": partial(setattr, backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer, for all": partial(setattr, backends, "fp32_precision", "tf32"),
    "oneDNN": partial(setattr, backends.mkldnn.conv, "fp32_precision", "bf16"),
    "warn only": partial(torch.use_deterministic_algorithms, True, warn_only=True),
    "no NaN": partial(torch.set_anomaly_enabled, True, False),
    "stance": partial(torch.compiler.set_stance, "force_eager"),
    "autocast": partial(torch.set_autocast_dtype, "cuda", torch.bfloat16),
}


@pytest.mark.parametrize("way", WAYS)
def test_torch_tells_the_worker_what_it_tells_the_caller_and_it_can_be_undone(way):
    before, told = flags.read(), as_torch_tells()
    WAYS[way]()
    assert in_worker(as_torch_tells) == as_torch_tells() != told
    flags.apply(before)
    assert as_torch_tells() == told


def test_a_named_precision_overrides_every_switch():
    torch.set_float32_matmul_precision("medium")
    backends.fp32_precision = "tf32"
    torch.set_grad_enabled(False)
    found = sb.measure(checks.layers, 0.01, params={"device": "cpu", "precision": "fp32"})
    names = "tf32_matmul", "tf32_conv", "mkldnn_matmul", "matmul_precision", "grad_enabled"
    assert [found.details["flags"][n] for n in names] == [False, False, "none", "highest", True]


def test_the_compilers_settings_arrive_and_are_recorded():
    def own_pass(graph):
        return "ran"

    def build():
        inductor = torch._inductor.config
        assert inductor.max_autotune and inductor.triton.cudagraphs
        assert inductor.post_grad_custom_post_pass(None) == "ran"
        assert torch._dynamo.config.recompile_limit == 3
        return lambda: None

    changes = {"max_autotune": True, "triton.cudagraphs": True}
    with (
        torch._inductor.config.patch(changes | {"post_grad_custom_post_pass": own_pass}),
        torch._dynamo.config.patch(cache_size_limit=3),
    ):
        stored = sb.measure(build, 0.01).details["flags"]
    assert stored["torch._inductor.config.max_autotune"] is True
    assert stored["torch._inductor.config.post_grad_custom_post_pass"].endswith("own_pass")
    assert not any("config" in name for name in sb.measure(lambda: int, 0.01).details["flags"])


def test_a_setting_that_cannot_be_sent_is_refused_by_name():
    with (
        torch._inductor.config.patch(
            post_grad_custom_post_pass=SimpleNamespace(it=(n for n in ""))
        ),
        pytest.raises(sb.InputError, match="post_grad_custom_post_pass"),
    ):
        sb.measure(lambda: int, 0.01)
