"""Tensors that several processes have. Nothing here synchronises, since a program for the CPU would not."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import sharing_jobs as jobs
import torch
import torch.multiprocessing as mp
from parity import DEVICE

SPAWN = mp.get_context("spawn")
START = "import os, pickle, pytest, torch, torch_anygpu\ntorch_anygpu.enable()\n"

pytestmark = pytest.mark.skipif(not torch.ops.anygpu.can_share(0), reason="the driver cannot share memory")


@pytest.fixture(scope="module")
def own_validation_logs():
    """A process would empty the log of the one that started it."""
    with pytest.MonkeyPatch.context() as patch:
        if log := os.environ.get("VK_KHRONOS_VALIDATION_LOG_FILENAME"):
            yield lambda name: patch.setenv("VK_KHRONOS_VALIDATION_LOG_FILENAME", f"{log}.{name}")
        else:
            yield lambda name: None


@pytest.fixture(scope="module")
def elsewhere(own_validation_logs):
    """Calls a function in another process."""
    torch.anygpu.init()
    own_validation_logs("pool")
    with SPAWN.Pool(1) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(300)


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def test_hogwild_trains_the_model_that_was_sent(elsewhere):
    def trained(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(device)
        jobs.train(model, 1)
        model.share_memory()
        assert all(p.is_shared() and p.grad.is_shared() for p in model.parameters())
        for steps in 1, 40:
            elsewhere(jobs.train, model, steps)
            jobs.train(model, 1)
        return {name: x.cpu() for name, x in model.state_dict().items()}

    torch.testing.assert_close(trained(DEVICE), trained("cpu"), rtol=1e-3, atol=1e-4)


def test_both_sides_see_work_that_was_held_back_or_looks_dead(elsewhere):
    def seen(device):
        x = torch.arange(6.0, device=device).mul_(2).add_(1)
        before, pointer = x * 3, x.data_ptr()
        assert not x.is_shared()
        elsewhere(jobs.keep, "x", x)
        assert x.is_shared() and (device == "cpu" or x.data_ptr() == pointer)
        results = [before]
        for _ in range(3):
            results.append(x + 1)
            elsewhere(jobs.call_on, "x", "neg_")
            x[1::2].mul_(2)
            results.append(torch.tensor(elsewhere(jobs.call_on, "x", "tolist")))
        x.fill_(7)
        del x
        torch.zeros(6, device=device).share_memory_()
        return [x.tolist() for x in results], elsewhere(jobs.call_on, "x", "tolist")

    assert seen(DEVICE) == seen("cpu")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_views_of_one_storage_stay_together(elsewhere, dtype):
    def changed(device):
        base = torch.arange(35).view(5, 7).to(dtype).to(device)
        tensors = base[1:4, 1::2].t(), base, base[0].expand(2, 7), base[:0], base.new_empty(0, 2)
        back = elsewhere(jobs.zero_first, tensors)
        assert back[0].untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
        return [(x.tolist(), x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (*tensors, *back)]

    assert changed(DEVICE) == changed("cpu")


def test_large_sparse_and_borrowed_storages(elsewhere):
    large = torch.ones(1 << 20 | 3, device=DEVICE)
    elsewhere(jobs.zero_first, (large[5:],))
    assert large.sum().item() == 5
    base = torch.ones(9, dtype=torch.uint8, device=DEVICE)
    elsewhere(jobs.zero_first, (torch.from_dlpack(base[3:8]),))
    assert base.tolist() == [1, 1, 1, 0, 0, 0, 0, 0, 1]
    sparse = torch.eye(3, device=DEVICE).to_sparse()
    assert torch.equal(elsewhere(torch.Tensor.to_dense, sparse).cpu(), torch.eye(3))


def test_a_process_inherits_a_model_and_its_tensors_outlive_it(elsewhere, own_validation_logs):
    model = torch.nn.ParameterList(torch.zeros(2, device=DEVICE) for _ in range(1100))
    ours, theirs = SPAWN.Pipe()
    own_validation_logs("process")
    process = SPAWN.Process(target=jobs.fill_and_send, args=(model, theirs), daemon=True)
    process.start()
    theirs.close()
    made = ours.recv()
    ours.send("received")
    process.join()
    assert process.exitcode == 0 and model[0].tolist() == [1, 1] and model[-1].tolist() == [2, 2]
    elsewhere(torch.Tensor.neg_, made)
    assert made.tolist() == [0, -1, -2]


def test_a_graph_follows_tensors_that_are_shared_after_its_capture(elsewhere):
    x, graph = torch.ones(4, device=DEVICE), torch.anygpu.Graph()
    with torch.anygpu.graph(graph):
        y = x.add_(1) * 10
        with pytest.raises(RuntimeError, match="cannot capture the sharing"):
            x.share_memory_()
    graph.replay()
    elsewhere(jobs.keep, "y", y)
    elsewhere(torch.Tensor.neg_, x)
    in_its_old_place = [torch.zeros(4, device=DEVICE) for _ in range(8)]
    graph.replay()
    assert x.tolist() == [-1] * 4 and elsewhere(jobs.call_on, "y", "tolist") == [-10] * 4
    assert not torch.cat(in_its_old_place).any()


def test_only_the_sender_can_grow_a_storage_which_ends_the_sharing(elsewhere):
    x = torch.ones(4, device=DEVICE)
    elsewhere(jobs.keep, "x", x)
    with pytest.raises(RuntimeError, match="not resizable"):
        elsewhere(jobs.call_on, "x", "resize_", 5000)
    assert x.resize_(2).is_shared() and not x.resize_(5000).is_shared()
    assert x[:4].add_(1).tolist() == [2] * 4
    assert elsewhere(jobs.call_on, "x", "detach").tolist() == [1] * 4


def test_no_memory_or_file_is_left_behind(elsewhere):
    def exchange():
        for size in 3, 1 << 20:
            x = torch.ones(size, device=DEVICE)
            assert elsewhere(torch.neg, x)[0].item() == -1
        del x
        return jobs.resources(), elsewhere(jobs.resources)

    exchange()
    before = exchange()
    for _ in range(5):
        after = exchange()
    assert after == before


def test_a_result_of_bad_data_is_not_sent():
    x = torch.ones(3, device=DEVICE)[torch.tensor([5], device=DEVICE)]
    with pytest.raises(IndexError):
        sent(x)


def test_a_process_with_another_gpu_refuses_a_tensor(run_python, mock_loader):
    code = f"""
torch.multiprocessing.current_process().authkey = {bytes(mp.current_process().authkey)}
pickle.loads({bytes(ForkingPickler.dumps(torch.ones(1, device=DEVICE)))})
"""
    done = run_python("-c", START + code, status=1, MOCK_GPUS="discrete:1", **mock_loader)
    assert "does not have that GPU with the same driver" in done.stderr


def test_a_driver_that_cannot_share_refuses_or_sends_a_copy_and_says_so(run_python, mock_loader):
    code = """
from multiprocessing.reduction import ForkingPickler
x = torch.arange(4.0, device="anygpu")
model = torch.nn.Linear(1, 1).to("anygpu")
for share in x.share_memory_, x.untyped_storage().share_memory_, model.share_memory:
    pytest.raises(RuntimeError, share).match("cannot share")
with pytest.warns(UserWarning, match="gets a copy"):
    view, whole = pickle.loads(ForkingPickler.dumps((x[2:], x)))
view.neg_()
assert whole.tolist() == [0, 1, -2, -3] and x.tolist() == [0, 1, 2, 3]
assert whole.device == x.device and not x.is_shared() and not whole.is_shared()
assert torch.ones(1).share_memory_().is_shared()
"""
    run_python("-c", START + code, MOCK_NO_SHARING="1", **mock_loader)
