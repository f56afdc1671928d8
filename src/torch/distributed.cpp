// The operators of `torch.distributed`. gloo cannot read device memory, so tensors go through the host.
#include <future>
#include <list>
#include <span>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/aten.h"

namespace anygpu::backend::distributed {
namespace {

using at::Tensor;
using c10::IValue;
using c10::ivalue::Future;
using Timeout = std::chrono::milliseconds;

// What an operator does with its first argument. Any other tensor is only read.
enum class Kind : uint8_t { Update, Fill, Receive, Send };

// `value` with `change` applied to each of its tensors, which may be in nested lists.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// gloo exchanges raw memory, so every rank must use the same layout.
Tensor empty_on_host(const Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
}

Tensor download(const Tensor& tensor) {
  return tensor.is_sparse() ? tensor.cpu() : empty_on_host(tensor).copy_(tensor);
}

struct Output {
  Tensor device, host;
};

// gloo's work, followed by the upload of its results. It makes progress whether or not anyone waits.
class StagedWork final : public c10d::Work {
 public:
  StagedWork(c10::intrusive_ptr<Work> on_host, std::vector<Output> outputs, bool is_receive)
      : Work(-1, on_host->retrieveOpType()),
        on_host_(std::move(on_host)),
        outputs_(std::move(outputs)),
        is_receive_(is_receive) {}

  void start();
  // Ends it with an error, unless it is done. Nothing is uploaded afterwards.
  void abandon();
  bool wait(Timeout timeout) override;

  c10::intrusive_ptr<Future> getFuture() override { return future_; }
  std::vector<Tensor> result() override;
  int sourceRank() const override { return on_host_->sourceRank(); }
  uint64_t getSequencenumber() const override { return on_host_->getSequencenumber(); }

  // A receive does not count: it may be waiting for a message that this rank has yet to ask for.
  bool holds_up(const Tensor& tensor) const {
    return !is_receive_ && std::ranges::any_of(outputs_, [&](const Output& output) {
      if (tensor.is_sparse() || output.device.is_sparse()) return tensor.is_same(output.device);
      const at::MemOverlapStatus overlap = at::get_overlap_status(output.device, tensor);
      return overlap == at::MemOverlapStatus::Full || overlap == at::MemOverlapStatus::Partial;
    });
  }

 private:
  void wait_on_host(Timeout timeout);
  void stop_watching();
  void complete(const IValue& result, std::exception_ptr error);
  IValue on_device(const IValue& result) const;

  const c10::intrusive_ptr<Work> on_host_;
  const std::vector<Output> outputs_;
  const bool is_receive_;
  c10::intrusive_ptr<Future> future_;
  std::future<void> watcher_;  // the thread that waits for work that has no future
  std::mutex waiting_, uploading_;
  bool is_settled_ = false;
};

// The works that may still write to the device.
struct Unfinished {
  std::mutex mutex;
  std::condition_variable shrank;
  std::list<c10::intrusive_ptr<StagedWork>> works;
};

// It is never destroyed, since gloo's threads may outlive this library's static objects.
Unfinished& unfinished() {
  static auto* const instance = new Unfinished;
  return *instance;
}

c10::intrusive_ptr<Future> future_of(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const c10::Error&) {  // which is the only way to learn that it has none
    return {};
  }
}

void StagedWork::start() {
  const auto self = c10::intrusive_ptr<StagedWork>::reclaim_copy(this);
  const c10::intrusive_ptr<Future> host_future = is_receive_ ? nullptr : future_of(*on_host_);
  future_ =
      c10::make_intrusive<Future>(host_future ? host_future->elementType() : c10::ListType::ofTensors());
  {
    const std::scoped_lock lock(unfinished().mutex);
    unfinished().works.push_back(self);
  }
  if (host_future) {
    // gloo runs this before it counts the work as done, so a barrier waits for the upload too.
    host_future->addCallback([self](Future& done) {
      self->complete(done.hasError() ? IValue() : done.value(), done.exception_ptr());
    });
    return;
  }
  // As on the CPU, a receive cannot time out until its caller waits for it.
  constexpr Timeout kForever = std::chrono::years(10);
  std::promise<void> ended;
  watcher_ = ended.get_future();
  std::thread([self, timeout = is_receive_ ? kForever : kNoTimeout, ended = std::move(ended)]() mutable {
    self->wait_on_host(timeout);
    ended.set_value();
  }).detach();
}

void StagedWork::wait_on_host(Timeout timeout) {
  try {
    if (!on_host_->wait(timeout) && is_receive_) return;  // after `stop_watching`
  } catch (...) {
    complete({}, std::current_exception());
    return;
  }
  c10::List<Tensor> result;
  for (const Output& output : outputs_) result.push_back(output.host);
  complete(result, nullptr);
}

void StagedWork::stop_watching() {
  if (!watcher_.valid()) return;
  on_host_->abort();  // ends the wait, and leaves the receive posted
  watcher_.get();
}

bool StagedWork::wait(Timeout timeout) {
  if (is_receive_ && !isCompleted()) {
    // The caller takes the watcher's place, so that gloo applies its timeout or the group's.
    const std::scoped_lock lock(waiting_);
    stop_watching();
    if (!isCompleted()) wait_on_host(timeout);
  }
  return Work::wait(timeout);
}

std::vector<Tensor> StagedWork::result() {
  TORCH_CHECK(future_->completed(), "call wait() before result()");
  std::vector<Tensor> tensors;
  map_tensors(future_->value(), [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

void StagedWork::abandon() {
  complete({}, std::make_exception_ptr(std::runtime_error("the process is ending")));
  if (const std::unique_lock lock(waiting_, std::try_to_lock); lock && is_receive_) stop_watching();
}

void StagedWork::complete(const IValue& result, std::exception_ptr error) {
  IValue value;
  {
    const std::scoped_lock lock(uploading_);
    if (std::exchange(is_settled_, true)) return;
    try {
      if (error) std::rethrow_exception(error);
      // As on other devices, autograd does not see what a collective writes.
      const at::AutoDispatchBelowADInplaceOrView unseen;
      for (const auto& [device, host] : outputs_) device.copy_(host);
      value = on_device(result);
    } catch (...) {
      error = std::current_exception();
    }
  }
  {
    const std::scoped_lock lock(unfinished().mutex);
    unfinished().works.remove_if([this](const auto& work) { return work.get() == this; });
  }
  unfinished().shrank.notify_all();
  if (error)
    future_->setError(error);
  else
    future_->markCompleted(std::move(value));
  finish(error);
}

// gloo's results are the outputs, or parts of them.
IValue StagedWork::on_device(const IValue& result) const {
  return map_tensors(result, [this](const Tensor& part) {
    for (const auto& [device, host] : outputs_) {
      if (part.is_same(host)) return device;
      if (!part.is_sparse() && part.is_alias_of(host) && device.is_contiguous())
        return device.as_strided(part.sizes(), part.strides(),
                                 device.storage_offset() + part.storage_offset());
    }
    return outputs_.empty() ? part : part.to(outputs_.front().device.device());
  });
}

// Scripts for NCCL pass one collective's output to the next without waiting, since a stream orders them.
void wait_for_writers(const Tensor& tensor) {
  std::unique_lock lock(unfinished().mutex);
  unfinished().shrank.wait(lock, [&] {
    return std::ranges::none_of(unfinished().works, [&](const auto& work) { return work->holds_up(tensor); });
  });
}

// Every operator returns its work last, and before that its first argument or nothing.
template <Kind kind>
void staged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView unseen;
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  IValue first = arguments.front();
  std::vector<Output> outputs;
  for (IValue& argument : arguments) {
    const bool is_output = kind != Kind::Send && &argument == arguments.data();
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      wait_for_writers(tensor);
      // A receive keeps its contents too, because a message may be shorter than its tensor.
      Tensor host = is_output && kind == Kind::Fill ? empty_on_host(tensor) : download(tensor);
      // Another thread can drop an alias without the GIL. A sparse alias would not share what is written.
      if (is_output) outputs.push_back({tensor.is_sparse() ? tensor : tensor.tensor_data(), host});
      return host;
    });
  }
  op.callBoxed(stack);
  if (kind == Kind::Send) return;
  const auto work = c10::make_intrusive<StagedWork>(stack->back().toCustomClass<c10d::Work>(),
                                                    std::move(outputs), kind == Kind::Receive);
  work->start();
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
  if (op.schema().returns().size() == 2) (*stack)[stack->size() - 2] = std::move(first);
}

template <Kind kind>
void stage(torch::Library& library, std::initializer_list<const char*> names) {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  // PyTorch has kernels for these that pass device memory on, and warns when they are replaced.
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const char* name : names) {
    // The set differs between PyTorch versions.
    if (c10::Dispatcher::singleton().findSchema({std::string("c10d::") + name, ""}))
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<&staged<kind>>());
  }
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  stage<Kind::Update>(library, {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"});
  stage<Kind::Fill>(
      library, {"_allgather_base_", "_reduce_scatter_base_", "allgather_", "allgather_coalesced_",
                "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_", "gather_",
                "gather_into_tensor_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_", "scatter_"});
  stage<Kind::Receive>(library, {"recv_", "recv_any_source_"});
  stage<Kind::Send>(library, {"send"});
}

TORCH_LIBRARY_IMPL(c10d, SparsePrivateUse1, library) { stage<Kind::Update>(library, {"allreduce_"}); }

// A result that arrives while the process ends must not reach a device that is being closed.
void abandon_communication() {
  std::unique_lock lock(unfinished().mutex);
  const auto works = unfinished().works;
  lock.unlock();
  for (const auto& work : works) work->abandon();
}

TORCH_LIBRARY_FRAGMENT(anygpu, library) { library.def("abandon_communication", &abandon_communication); }

}  // namespace
}  // namespace anygpu::backend::distributed
