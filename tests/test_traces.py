"""Saved traces: small ones with known answers, real ones from GPUs, and files that are none."""

import gzip
import json

import pytest
import torch
from pytest import approx

import stepbench as sb
from stepbench.cli import main
from stepbench.profiling import reading

MS = 1000  # A trace counts microseconds.
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


class Made:
    """A trace that is written event by event, in milliseconds."""

    def __init__(self, rank=None, **job):
        self.events, self.launches, self.rank, self.job = [], 100, rank, job

    def add(self, category, name, start, length, thread=1, process=9, **args):
        where = {"pid": process, "tid": thread, "ts": 1.7e15 + start * MS, "dur": length * MS}
        self.events.append({"ph": "X", "cat": category, "name": name, "args": args, **where})

    def mark(self, name, start, length):
        self.add("user_annotation", name, start, length)

    def launch(self, at, start, length, name="gemm", op="aten::mm", thread=1, stream=7, **args):
        self.launches += 1
        copy = name.startswith("Memcpy")
        call, kind = ("cudaMemcpyAsync", "gpu_memcpy") if copy else ("cudaLaunchKernel", "kernel")
        if op:
            self.add("cpu_op", op, at, 0.008, thread, **args)
        self.add("cuda_runtime", call, at + 0.002, 0.004, thread, correlation=self.launches)
        self.add(kind, name, start, length, stream, 0, correlation=self.launches)

    def save(self, path):
        header = {"deviceProperties": [{"id": 0, "name": "A card"}]}
        header |= {} if self.rank is None else {"distributedInfo": {"rank": self.rank, **self.job}}
        path.write_text(json.dumps(header | {"traceEvents": self.events}, indent=1))
        return path


@pytest.fixture
def loop(tmp_path):
    """Profile three marked steps, each written by `body(trace, start)`."""

    def profile(length, body, marked=True):
        made = Made()
        for number in range(3):
            if marked:
                made.mark(f"ProfilerStep#{number}", number * length, length)
            body(made, number * length)
        return sb.profile(made.save(tmp_path / "trace.json"))

    return profile


def kinds(found):
    return [finding.kind for finding in found.findings]


def test_a_host_that_runs_ahead_does_not_shorten_the_step(tmp_path):
    made = Made()
    made.add("kernel", "left over", 0, 5, 7, 0, correlation=3)
    for number in range(3):
        made.mark(f"ProfilerStep#{number}", number, 1)
        made.launch(number + 0.1, 5 + 10 * number, 10)
    made.mark("ProfilerStep#3", 3, 0.01)  # what leaving the profiler's block records
    found = sb.profile(made.save(tmp_path / "t.json"))
    assert (found.steps, found.step_s, found.busy_s) == (3, approx(0.01), approx(0.01))
    assert (found.device, found.findings, found.top) == ("A card", [], [["gemm", 1, 1]])
    assert found.data_wait_s is found.communication_s is found.memory is None
    assert found.layers.empty


def test_busy_time_counts_overlapping_kernels_once_and_no_annotation(loop):
    def body(made, at):
        made.launch(at, at + 1, 2)
        made.launch(at + 0.02, at + 2, 2, stream=8)
        made.add("gpu_user_annotation", "step", at, 9, 7, 0)

    assert loop(10, body).busy_s == approx(0.003)


@pytest.mark.parametrize(("kernel", "waited"), [(5, 4), (9.9, 0)])
def test_loading_counts_only_while_the_device_is_idle(loop, kernel, waited):
    def body(made, at):
        made.launch(at, at + 0.01, kernel)
        made.mark(LOADER, at + 1, 8.01)

    found = loop(10, body)
    assert found.data_wait_s == approx(waited / 1000, abs=1e-6)
    assert kinds(found) == ["data"] * bool(waited)
    assert all(each.gain_s == found.data_wait_s and "workers" in each for each in found.findings)


def test_communication_beside_computing_is_hidden(loop):
    def body(made, at):
        made.launch(at, at + 0.1, 6)
        made.launch(at + 0.02, at + 4.1, 5, "ncclDevKernel_AllReduce", "c10d::allreduce_", stream=9)

    found = loop(10, body)
    assert (found.hidden_communication_s, found.exposed_communication_s) == approx((0.002, 0.003))
    assert (found.busy_s, found.idle_s, kinds(found)) == (
        approx(9e-3),
        approx(1e-3),
        ["communication"],
    )


@pytest.mark.parametrize(("blocked", "gain"), [(5.9, 0.004), (0.01, None)])
def test_a_synchronisation_costs_no_more_than_the_host_waited(loop, blocked, gain):
    def body(made, at):
        made.launch(at, at + 0.01, 5.99)
        made.add("cpu_op", "aten::item", at + 6 - blocked, blocked + 0.01)
        made.add("cuda_runtime", "cudaStreamSynchronize", at + 6 - blocked, blocked)

    found = [each for each in loop(10, body).findings if each.kind == "sync"]
    assert [each.gain_s for each in found] == ([approx(gain, rel=0.01)] if gain else [])
    assert all("aten::item" in each for each in found)


@pytest.mark.parametrize("memory", ["Pageable", "Pinned"])
def test_unpinned_copies(loop, memory):
    def body(made, at):
        made.launch(at, at + 0.01, 3, f"Memcpy HtoD ({memory} -> Device)", "aten::to")
        made.launch(at + 3, at + 3.01, 6.9)

    assert kinds(loop(10, body)) == ["copies"] * (memory == "Pageable")


def test_many_tiny_kernels(loop):
    def body(made, at):
        for number in range(200):
            made.launch(at + number / 20, at + number / 20 + 0.01, 0.005, "add", "aten::add")

    (finding,) = loop(10, body).findings
    assert (finding.kind, finding.gain_s) == ("tiny", approx(0.009, rel=0.01)) and "200" in finding


@pytest.mark.parametrize("second", ["aten::mul_", "aten::_fused_adam_"])
def test_an_unfused_optimizer(loop, second):
    def body(made, at):
        made.launch(at, at + 0.01, 6)
        made.mark("Optimizer.step#Adam.step", at + 1, 1)
        made.launch(at + 1.1, at + 6.01, 1, op="aten::add_")
        made.launch(at + 1.2, at + 7.01, 2.9, op=second)

    found = loop(10, body).findings
    assert [each.gain_s for each in found] == [approx(0.0039, rel=0.01)] * (second == "aten::mul_")


def test_compiling_inside_the_steps(loop):
    def body(made, at):
        made.mark("_compile.compile_inner (dynamo_timed)", at, 8)
        made.launch(at + 8, at + 8.01, 1.9)

    assert [(e.kind, e.gain_s) for e in loop(10, body).findings] == [("compiling", approx(0.008))]


def test_a_backward_kernel_belongs_to_the_layer_that_made_its_node(loop):
    def body(made, at):
        for number, name in enumerate(["Linear_0", "Linear_1"]):
            sequence = {"Sequence number": at + number, "Fwd thread id": 0}
            made.add("python_function", f"nn.Module: {name}", at + number / 10, 0.05)
            made.launch(at + number / 10 + 0.01, at + 0.02 + number, 1, **sequence)
            node = "autograd::engine::evaluate_function: MmBackward0"
            made.add(
                "cpu_op", node, at + 1 - number / 10, 0.05, 2, **sequence | {"Fwd thread id": 1}
            )
            made.launch(
                at + 1.01 - number / 10, at + [4.02, 2.02][number], [5, 2][number], thread=2
            )

    found = loop(10, body)
    rows = found.layers.set_index("layer")
    assert list(rows.backward_s[["Linear_0", "Linear_1"]]) == approx([0.005, 0.002], rel=0.01)
    assert list(rows.forward_s[["Linear_0", "Linear_1"]]) == approx([0.00102, 0.001])
    assert rows.total_s.sum() == approx(found.step_s) and rows.flops.isna().all()
    assert found.folded().loc[0, ["layer", "count"]].tolist() == ["Linear_*", 2]
    assert "Linear_*" in found.plot().rows[0]


def test_without_marks_a_step_is_an_update_or_is_missing(loop):
    def body(made, at):
        made.launch(at, at + 0.01, 7)

    def updating(made, at):
        body(made, at)
        made.mark("Optimizer.step#SGD.step", at + 8, 1)

    whole, inferred = loop(10, body, marked=False), loop(10, updating, marked=False)
    assert (whole.step_s, whole.steps, whole.busy_s) == (None, None, approx(0.021))
    assert (inferred.step_s, inferred.busy_s) == approx((0.01, 0.007))
    assert all("no step marks" in each.cautions[0] for each in (whole, inferred))


def test_scaling_to_another_step_time_leaves_the_kernels_alone(loop):
    found = loop(10, lambda made, at: made.launch(at, at + 0.01, 4)).scaled(0.005)
    assert (found.step_s, found.busy_s, found.busy_share) == approx((0.005, 0.004, 0.8))


def test_a_folder_is_read_as_the_rank_that_holds_up_the_others(tmp_path, capsys):
    for rank, work in enumerate([2, 8, 3]):
        (made := Made(rank)).mark("ProfilerStep#1", 0, 10)
        made.launch(0, 0.1, work)
        made.launch(0.02, 0.1 + work, 9 - work, "ncclKernel_AllReduce", "c10d::allreduce_")
        made.save(tmp_path / f"{9 - rank}.pt.trace.json")
    (tmp_path / "settings.json").write_text('{"batch": 4}')
    found = sb.profile(tmp_path)
    assert list(found.ranks.exposed_communication_s) == approx([0.007, 0.001, 0.006])
    assert found.exposed_communication_s == approx(0.001)
    assert "8.pt.trace.json" in found.cautions[0] and "settings.json" in found.cautions[1]
    assert main(["profile", str(tmp_path), "--json"]) == 0
    assert [each["rank"] for each in json.loads(capsys.readouterr().out)["ranks"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("ranks", "covered"), [([0, 1, 2], None), ([0, 2], "2 of"), ([0, 0, 1], "2 of"), ([1], "1 of")]
)
def test_missing_ranks_get_a_caution(tmp_path, ranks, covered):
    for n, rank in enumerate(ranks):
        (made := Made(rank, world_size=3)).mark("ProfilerStep#1", 0, 10)
        made.launch(0, 0.1, 5)
        made.save(tmp_path / f"{n}.json")
    said = " ".join(sb.profile(tmp_path).cautions)
    assert f"{covered} the job's 3 ranks" in said if covered else "the job's" not in said
    assert "1 of the job's 3 ranks" in sb.profile(tmp_path / "0.json").cautions[-1]


@pytest.mark.parametrize(
    ("other", "sizes"), [({}, "1 and 2"), ({"rank": 1, "world_size": 8}, "2 and 8")]
)
def test_traces_of_different_jobs_in_one_folder_get_a_caution(tmp_path, other, sizes):
    for n, made in enumerate([Made(0, world_size=2), Made(**other)]):
        made.mark("ProfilerStep#1", 0, 10)
        made.launch(0, 0.1, 5)
        made.save(tmp_path / f"{n}.json")
    assert f"different jobs, of {sizes} ranks" in " ".join(sb.profile(tmp_path).cautions)


def test_names_stay_text(loop):
    found = loop(10, lambda made, at: made.launch(at, at + 0.01, 9, "<b>$x$</b>"))
    assert "<b>" not in found._repr_html_() and "<b>$x$</b>" in repr(found)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: gzip.compress(data)[:-30], "cut off"),
        (lambda data: data[: data.rindex(b"]")], "cut off"),
        (lambda data: data[: data.rindex(b"correlation")], "cut off"),
        (lambda data: data.replace(b"aten::mm", rb"C:\Users\model.py"), "bare backslash"),
        (lambda data: data.replace(b"aten::mm", rb"src\utils.py"), "bare backslash"),
        (lambda data: data[: data.rindex(b"]")] + b",]}", "comma before a closing bracket"),
        (lambda data: data[:-1] + b",}", "comma before a closing bracket"),
        (lambda data: data + data, "goes on after the end"),
        (lambda data: data[:-1] + b', "traceName": }', "not valid JSON"),
        (lambda data: b"", "empty"),
        (lambda data: b"loss,step\n1,2\n", "not JSON"),
        (lambda data: b'{"traceEvents": []}', "no operators or kernels"),
        (lambda data: b'[{"ph": "X", "cat": "kernel", "ts": "soon", "dur": {}}]', "no operators"),
        (lambda data: b'{"a": nonsense, ' + data[1:], "not valid JSON"),
        (lambda data: gzip.compress(data + b" " * 5000), "fewer steps"),
    ],
)
def test_a_file_that_is_no_trace(change, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 5000)
    (made := Made()).launch(0, 1, 1)
    path = made.save(tmp_path / "trace.json.gz")
    path.write_bytes(change(path.read_bytes()))
    assert main(["profile", str(path)]) == 2
    assert words in capsys.readouterr().err


def test_a_trace_that_is_too_large_is_refused_from_its_size(tmp_path, monkeypatch):
    (made := Made()).launch(0, 1, 1)
    made.save(tmp_path / "a.json")
    with (tmp_path / "b.json").open("w") as file:
        file.truncate(5 * 2**30)  # It takes no room on the disk.
    with pytest.raises(sb.InputError, match=r"b\.json holds over 4.00 GiB"):
        reading.read(tmp_path / "b.json")
    monkeypatch.delattr(reading, "read")
    with pytest.raises(sb.InputError, match=r"b\.json holds over 4.00 GiB"):
        sb.profile(tmp_path)


def test_a_missing_file_an_empty_folder_and_a_script(tmp_path):
    for path, words in [("absent.json", "check the path"), ("", "no trace"), ("a.py", "sb.script")]:
        with pytest.raises(sb.InputError, match=words):
            sb.profile(tmp_path / path)


# Milliseconds for the whole file, as their sources' tests or an independent count give them.
REAL = {
    "kineto/v100-resnet50-workers-0": (6, 603.558),
    "kineto/v100-resnet50-workers-4": (6, 614.413),
    "TraceLens/h100-bert-small": (1, 0.30944),
    "TraceLens/h100-qwen": (1, 31.90548),
    "TraceLens/mi300-resnet-ddp": (3, 56.234),
    "TraceLens/mi210-kernels-only": (None, 5.34337),
    "HolisticTraceAnalysis/v100-resnet": (5, 472.462),
    "HolisticTraceAnalysis/a100-resnet-ddp": (3, 157.5),
    "HolisticTraceAnalysis/mi250-toy": (1, 0.149),
    "HolisticTraceAnalysis/a100-compiled": (1, 0.00176),
    "HolisticTraceAnalysis/cpu-only": (1, None),
}


@pytest.mark.parametrize("name", REAL)
def test_real_traces(name, external):
    found, (steps, busy) = sb.profile(external / "traces" / f"{name}.json.gz"), REAL[name]
    assert found.steps == steps and found.verdict in repr(found) and found.plot().rows
    assert found.busy_s == (busy and approx(busy / 1000 / (steps or 1), rel=0.001))
    if "workers" in name:
        step, share = (0.1776, 0.334) if name.endswith("0") else (0.1411, 0.0084)
        assert found.step_s == approx(step, rel=0.001)
        assert found.data_wait_s / found.step_s == approx(share, abs=0.005)
        assert ("data" in kinds(found), kinds(found)[0] == "data") == (share > 0.1,) * 2
    if name.endswith(("qwen", "v100-resnet")):
        assert found.findings == []
    if name.endswith(("bert-small", "a100-resnet-ddp")):
        assert kinds(found)[0] == "tiny"
    if "mi300" in name:
        assert (3 * found.communication_s, kinds(found)) == (
            approx(0.0472, 1e-3),
            ["communication"],
        )


def test_without_marks_two_optimizers_of_one_class_make_one_step(loop):
    def body(made, start):
        for at, operators in ((start, 2), (start + 4, 5)):
            for n in range(operators):
                made.add("cpu_op", "aten::mm", at + n, 0.5)
            made.mark("Optimizer.step#Adam.step", at + operators, 0.5)

    found = loop(10, body, marked=False)
    assert (found.steps, found.step_s) == (2, approx(0.01)) and "is 2 of" in found.cautions[0]


def test_a_saved_trace_names_a_slow_layer_of_the_users_and_marked_loading(loop):
    def body(made, start):
        made.mark("data", start, 2)
        made.add("python_function", "nn.Module: Nap_0", start + 2, 7)
        made.add("python_function", "net.py(3): forward", start + 2.1, 6.8)
        made.add("cpu_op", "aten::mm", start + 9, 1)

    found = loop(10, body)
    assert kinds(found) == ["slow", "data"] and found.findings[0].place == "layer Nap_0"
    assert found.data_wait_s == approx(0.002)


@pytest.mark.parametrize(
    ("kernel", "op", "talks"),
    [
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", None, True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>", None, True),
        ("void vllm::cross_device_reduce_1stage<half, 8>", None, True),
        ("barrier_kernel", "symm_mem::one_shot", True),
        ("opaque", "mine::all_to_all", True),
        ("opaque", "HorovodAllreduce", True),
        ("_Z24ncclDevKernel_Generic", None, True),
        ("small_gather_kernel", None, False),
        ("_ZN3c106detail4gelu", None, False),
        ("BlockAllReduce", "_C::rms_norm", False),
        ("gemm", "symm_mem::fused_all_gather_matmul", False),
        ("scatter_gather_all_reduce_like", "aten::index_add", False),
        ("triton_poi_fused_all_gather_into_tensor_mul_0", None, False),
        ("void at::native::reduce_kernel<512, 1>", "aten::sum", False),
    ],
)
def test_a_kernel_communicates_by_its_operator_or_else_by_its_name(kernel, op, talks, loop):
    def step(made, at):
        made.launch(at, at + 0.01, 2)
        made.launch(at + 0.1, at + 2.01, 7.9, kernel, op)

    assert loop(10, step).exposed_communication_s == (approx(0.0079) if talks else None)


def test_time_that_the_trace_does_not_explain_gets_no_verdict(tmp_path):
    """The device is still at earlier work, which this slice of a trace lacks."""
    made = Made()
    for number in range(20):
        made.launch(number / 10, 100 + 5 * number, 5)
    found = sb.profile(made.save(tmp_path / "trace.json"))
    assert (found.busy_share, found.unexplained_share) == approx((0.5, 0.495), abs=0.001)
    assert "no verdict" in found.verdict and found.findings == []


def test_launches_whose_kernels_are_lost_give_no_verdict_and_no_advice(loop):
    def step(made, at):
        for number in range(100):
            made.launch(at + number / 10, at + number / 10 + 0.005, 0.01)
            made.events[-1:] = made.events[-1:] if number < 20 else []

    found = loop(10, step)
    assert "no verdict" in found.verdict and found.findings == []
    assert "80% of the launches" in found.cautions[0]


def test_a_closures_forward_pass_is_not_the_optimizers(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(64, 256)
    with torch.profiler.profile() as profiler:
        for _ in range(4):
            optimizer.step(lambda: (model(x).square().mean().backward(), model[0](x)))
    profiler.export_chrome_trace(path := str(tmp_path / "trace.json"))
    spent = sb.profile(path).spent
    of_the_update = {row["kernel"] for row in spent if row["phase"] == "optimizer"}
    assert "aten::addcdiv_" in of_the_update
    assert not of_the_update & {"aten::linear", "aten::tanh", "aten::mean"}
