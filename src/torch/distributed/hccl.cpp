#include "torch/distributed/hccl.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <utility>

#include "chip/chip.h"
#include "torch/device/runtime.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/distributed/communicator.h"

namespace foothill::npu {
namespace {

using c10d::ReduceOp;
using WorkPtr = HcclBackend::WorkPtr;

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  int rank() const override { return gloo_->getRank(); }
  int size() const override { return gloo_->getSize(); }

  Wait start_send(const at::Tensor& bytes, int to, Channel channel) override {
    Tensors tensors{bytes};
    return wait_for(gloo_->send(tensors, to, static_cast<int>(channel)));
  }
  Wait start_receive(const at::Tensor& bytes, int from, Channel channel) override {
    Tensors tensors{bytes};
    return wait_for(gloo_->recv(tensors, from, static_cast<int>(channel)));
  }
  void broadcast(const at::Tensor& bytes, int root, Timeout timeout) override {
    Tensors tensors{bytes};
    gloo_->broadcast(tensors, {.rootRank = root, .timeout = timeout})->wait();
  }
  void all_reduce(const at::Tensor& values, ReduceOp::RedOpType op, Timeout timeout) override {
    Tensors tensors{values};
    gloo_->allreduce(tensors, {.reduceOp = op, .timeout = timeout})->wait();
  }

 private:
  Wait wait_for(WorkPtr work) const {
    // Holds the backend too, since a transfer can outlive its group.
    return [gloo = gloo_, work = std::move(work)](Timeout timeout) {
      work->wait(timeout == c10d::kUnsetTimeout ? kNoTimeout : timeout);
    };
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

class JobWork final : public c10d::Work {
 public:
  JobWork(std::vector<JobDone> jobs, Tensors results)
      : jobs_(std::move(jobs)),
        results_(std::move(results)),
        device_(results_.empty() ? resolve(std::nullopt) : results_[0].device()),
        inputs_ready_(current_stream(device_)) {}

  bool isCompleted() override {
    if (!ends_within(std::chrono::milliseconds(0))) return false;
    inputs_ready_.synchronize();
    return true;
  }
  bool isSuccess() const override { return exception() == nullptr; }
  Tensors result() override { return results_; }

  std::exception_ptr exception() const override {
    try {
      if (ends_within(std::chrono::milliseconds(0))) rethrow();
      return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK_WITH(DistBackendError, timeout == kNoTimeout || ends_within(timeout),
                     "hccl: the work did not end within ", timeout.count(), " ms");
    rethrow();
    inputs_ready_.block(current_stream(device_));
    return true;
  }

  /// A chip's futures are complete from the start, so their callbacks run on the caller's thread
  /// and may call collectives of their own, as DDP's hooks do. Waiting here keeps that order.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    for (const JobDone& job : jobs_) job.wait();
    inputs_ready_.synchronize();  // The future cannot tell which stream will wait for it.
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (const std::exception_ptr error = exception()) {
      future->setError(error);
    } else {
      future->markCompleted(results_);
    }
    return future;
  }

 private:
  bool ends_within(std::chrono::milliseconds timeout) const {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    return std::ranges::all_of(jobs_, [&](const JobDone& job) {
      return job.wait_until(deadline) == std::future_status::ready;
    });
  }
  void rethrow() const {
    for (const JobDone& job : jobs_) job.get();
  }

  std::vector<JobDone> jobs_;
  Tensors results_;
  c10::Device device_;
  /// On a chip the work follows the stream that began it, so a wait for one is a wait for both.
  StreamMark inputs_ready_;
};

/// Calls `action`, and names `call` in any error.
template <class Action>
auto as_call(const char* call, const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(DistBackendError, false, "hccl ", call, ": ", error.msg());
  } catch (const std::exception& error) {
    TORCH_CHECK_WITH(DistBackendError, false, "hccl ", call,
                     ": a rank has died or has not answered in time: ", error.what());
  }
}

const at::Tensor& only(const char* call, const Tensors& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "hccl ", call, ": expected one tensor, but got ",
                    tensors.size());
  return tensors[0];
}

const Tensors& only(const char* call, const HcclBackend::TensorLists& lists) {
  TORCH_CHECK_VALUE(lists.size() == 1, "hccl ", call, ": expected one list of tensors, but got ",
                    lists.size());
  return lists[0];
}

/// A plain CPU tensor over the same bytes, which any thread may write in any autograd mode.
at::Tensor lend(const char* call, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.layout() == c10::kStrided, "hccl ", call,
              ": Tensors must be NPU and dense, but one is ", tensor.layout(), " on ",
              tensor.device());
  TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "hccl ", call,
              ": Tensors must be non-overlapping and dense, but one has sizes ", tensor.sizes(),
              " and strides ", tensor.strides());
  begin_call();
  check_order(call, tensor);
  const c10::InferenceMode ordinary(false);
  return at::empty({0}, tensor.dtype())
      .set_(host_alias(tensor.storage()), tensor.storage_offset(), tensor.sizes(),
            tensor.strides());
}

at::Tensor lend_contiguous(const char* call, const at::Tensor& tensor) {
  TORCH_CHECK(
      tensor.layout() != c10::kStrided || tensor.is_contiguous(tensor.suggest_memory_format()),
      "hccl ", call, ": Tensors must be contiguous, but one has sizes ", tensor.sizes(),
      " and strides ", tensor.strides());
  return lend(call, tensor);
}

void check_alike(const char* call, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.dtype() == b.dtype(), "hccl ", call, ": Tensors must have identical type, but got ",
              a.scalar_type(), " and ", b.scalar_type());
  TORCH_CHECK(a.device() == b.device(), "hccl ", call,
              ": Tensors must be on same NPU device, but got ", a.device(), " and ", b.device());
}

Reduction checked_reduction(const char* call, const ReduceOp& op, const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  constexpr std::array kEverywhere{at::kBool, at::kByte, at::kChar,  at::kShort,   at::kInt,
                                   at::kLong, at::kHalf, at::kFloat, at::kBFloat16};
  TORCH_CHECK(std::ranges::count(kEverywhere, dtype) > 0 ||
                  (dtype == at::kDouble && current_chip().generation == Generation::k950),
              "HCCL ", call, ": Unsupported data type at::k", dtype, " on ", current_chip().name);
  for (const auto& [bitwise, name] :
       {std::pair{ReduceOp::BAND, "BAND"}, {ReduceOp::BOR, "BOR"}, {ReduceOp::BXOR, "BXOR"}}) {
    TORCH_CHECK(op.op_ != bitwise, "Cannot use ReduceOp.", name, " with HCCL");
  }
  if (op.op_ != ReduceOp::PREMUL_SUM) return {op.op_};
  TORCH_CHECK(tensor.is_floating_point(), "hccl ", call,
              ": PreMulSum Data type must be half, float, bfloat16 or double, but got ", dtype);
  const auto* given = static_cast<const c10d::PreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK(given != nullptr, "hccl ", call, ": PREMUL_SUM needs a factor");
  const at::Tensor& factor = given->tensor_factor;
  return {op.op_, factor.defined() ? factor.item<double>() : given->double_factor};
}

/// A list for all ranks in which only `rank` has a tensor.
Tensors for_one_of(int ranks, int rank, const at::Tensor& tensor) {
  Tensors tensors(ranks);
  tensors[rank] = tensor;
  return tensors;
}

void check_pairs(const char* call, const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "hccl ", call, ": got ", outputs.size(),
                    " outputs for ", inputs.size(), " inputs");
}

Collective in_turn(std::vector<Collective> steps) {
  return [steps = std::move(steps)](const Collectives& group) {
    for (const Collective& step : steps) step(group);
  };
}

/// The inputs are copied first if an output may overwrite them before they are sent.
Collective all_to_all(Tensors outputs, Tensors inputs, bool may_overlap) {
  return [outputs = std::move(outputs), inputs = std::move(inputs),
          may_overlap](const Collectives& group) {
    Tensors sent = inputs;
    for (at::Tensor& tensor : sent) tensor = may_overlap ? tensor.clone() : tensor;
    group.exchange("all_to_all", outputs, sent);
  };
}

}  // namespace

HcclBackend::HcclBackend(c10::intrusive_ptr<c10d::Backend> gloo)
    : Backend(gloo->getRank(), gloo->getSize()),
      gloo_(std::move(gloo)),
      transport_(std::make_shared<GlooTransport>(gloo_)) {}

WorkPtr HcclBackend::barrier(const c10d::BarrierOptions& options) {
  synchronize_device(current_device());
  return enqueue("barrier", {}, options.timeout, &Collectives::barrier);
}

WorkPtr HcclBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const char* call = "broadcast";
  const at::Tensor tensor = lend_contiguous(call, only(call, tensors));
  const int root = checked_rank(call, options.rootRank);
  return enqueue(call, tensors, options.timeout,
                 [=](const Collectives& group) { group.broadcast(tensor, root); });
}

WorkPtr HcclBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const char* call = "reduce";
  const at::Tensor tensor = lend_contiguous(call, only(call, tensors));
  const Reduction reduction = checked_reduction(call, options.reduceOp, tensor);
  const int root = checked_rank(call, options.rootRank);
  return enqueue(call, tensors, options.timeout,
                 [=](const Collectives& group) { group.reduce(tensor, reduction, root); });
}

WorkPtr HcclBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const char* call = "allreduce";
  const at::Tensor tensor = lend_contiguous(call, only(call, tensors));
  const Reduction reduction = checked_reduction(call, options.reduceOp, tensor);
  return enqueue(call, tensors, options.timeout,
                 [=](const Collectives& group) { group.all_reduce(tensor, reduction); });
}

WorkPtr HcclBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  const char* call = "allreduce_coalesced";
  std::vector<Collective> steps;
  for (const at::Tensor& original : tensors) {
    check_alike(call, tensors[0], original);
    const at::Tensor tensor = lend(call, original);
    const Reduction reduction = checked_reduction(call, options.reduceOp, tensor);
    steps.emplace_back([=](const Collectives& group) { group.all_reduce(tensor, reduction); });
  }
  return enqueue(call, tensors, options.timeout, in_turn(std::move(steps)));
}

WorkPtr HcclBackend::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const char* call = "gather";
  const int root = checked_rank(call, options.rootRank);
  const Tensors sent = for_one_of(size_, root, lend_contiguous(call, only(call, inputs)));
  const Tensors results = rank_ == root ? only(call, outputs) : Tensors();
  const Tensors received = rank_ == root ? lend_per_rank(call, results, inputs[0]) : Tensors(size_);
  return enqueue(call, results, options.timeout, [=](const Collectives& group) {
    group.exchange(c10::str("gather to rank ", root), received, sent);
  });
}

WorkPtr HcclBackend::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  const char* call = "scatter";
  const int root = checked_rank(call, options.rootRank);
  const Tensors received = for_one_of(size_, root, lend_contiguous(call, only(call, outputs)));
  const Tensors sent =
      rank_ == root ? lend_per_rank(call, only(call, inputs), outputs[0]) : Tensors(size_);
  return enqueue(call, outputs, options.timeout, [=](const Collectives& group) {
    group.exchange(c10::str("scatter from rank ", root), received, sent);
  });
}

WorkPtr HcclBackend::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const char* call = "all_gather";
  const Tensors sent(size_, lend_contiguous(call, only(call, inputs)));
  const Tensors received = lend_per_rank(call, only(call, outputs), inputs[0]);
  return enqueue(call, outputs[0], options.timeout,
                 [=](const Collectives& group) { group.exchange(call, received, sent); });
}

WorkPtr HcclBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HcclBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  const char* call = "all_gather";
  check_pairs(call, outputs, inputs);
  std::vector<Collective> steps;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensors sent(size_, lend_contiguous(call, inputs[i]));
    const Tensors received = lend_parts(call, outputs[i], inputs[i]);
    steps.emplace_back([=](const Collectives& group) { group.exchange(call, received, sent); });
  }
  return enqueue(call, outputs, options.timeout, in_turn(std::move(steps)));
}

WorkPtr HcclBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const char* call = "reduce_scatter";
  const at::Tensor output = lend_contiguous(call, only(call, outputs));
  const Tensors parts = lend_per_rank(call, only(call, inputs), outputs[0]);
  const Reduction reduction = checked_reduction(call, options.reduceOp, output);
  return enqueue(call, outputs, options.timeout,
                 [=](const Collectives& group) { group.reduce_scatter(output, parts, reduction); });
}

WorkPtr HcclBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HcclBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  const char* call = "reduce_scatter";
  check_pairs(call, outputs, inputs);
  std::vector<Collective> steps;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor output = lend_contiguous(call, outputs[i]);
    const Tensors parts = lend_parts(call, inputs[i], outputs[i]);
    const Reduction reduction = checked_reduction(call, options.reduceOp, output);
    steps.emplace_back(
        [=](const Collectives& group) { group.reduce_scatter(output, parts, reduction); });
  }
  return enqueue(call, outputs, options.timeout, in_turn(std::move(steps)));
}

WorkPtr HcclBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  const char* call = "all_to_all";
  TORCH_CHECK_VALUE(!inputs.empty(), "hccl ", call, ": expected ", size_, " tensors, but got none");
  Tensors received = lend_per_rank(call, outputs, inputs[0]);
  Tensors sent = lend_per_rank(call, inputs, inputs[0]);
  const bool may_overlap =
      std::ranges::find_first_of(outputs, inputs, &at::Tensor::is_alias_of) != outputs.end();
  return enqueue(call, outputs, options.timeout,
                 all_to_all(std::move(received), std::move(sent), may_overlap));
}

WorkPtr HcclBackend::alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                                   Splits& input_splits, const c10d::AllToAllOptions& options) {
  const char* call = "all_to_all";
  check_alike(call, output, input);
  Tensors received = split_rows(lend_contiguous(call, output), output_splits);
  Tensors sent = split_rows(lend_contiguous(call, input), input_splits);
  return enqueue(call, {output}, options.timeout,
                 all_to_all(std::move(received), std::move(sent), output.is_alias_of(input)));
}

WorkPtr HcclBackend::send(Tensors& tensors, int to, int /*tag*/) {
  return start_transfer("send", tensors, to, &Collectives::start_send);
}

WorkPtr HcclBackend::recv(Tensors& tensors, int from, int /*tag*/) {
  return start_transfer("recv", tensors, from, &Collectives::start_receive);
}

void HcclBackend::startCoalescing() { coalescing_.emplace(); }

WorkPtr HcclBackend::endCoalescing() {
  auto jobs = std::exchange(coalescing_, std::nullopt);
  TORCH_CHECK(jobs, "hccl: coalescing has not been started");
  return c10::make_intrusive<JobWork>(std::move(*jobs), Tensors());
}

void HcclBackend::waitForPendingWorks() {
  queue_.submit([] {}).wait();
}

WorkPtr HcclBackend::enqueue(const char* call, Tensors results, Transport::Timeout timeout,
                             Collective run) {
  ++collectives_so_far_;
  Job job = [call, run = std::move(run), group = Collectives(transport_, timeout)] {
    as_call(call, [&] { run(group); });
  };
  return work_for(queue_.submit(std::move(job)), std::move(results));
}

// Not queued: two ranks that each send before they receive would wait for each other.
WorkPtr HcclBackend::start_transfer(const char* call, const Tensors& tensors, int peer,
                                    Start start) {
  const at::Tensor tensor = lend_contiguous(call, only(call, tensors));
  TORCH_CHECK_VALUE(checked_rank(call, peer) != rank_, "hccl ", call, ": rank ", peer,
                    " is the caller itself");
  const Collectives group(transport_, c10d::kUnsetTimeout);
  Job finish = as_call(call, [&] { return (group.*start)(tensor, peer); });
  return work_for(run_apart([call, finish = std::move(finish)] { as_call(call, finish); }),
                  tensors);
}

WorkPtr HcclBackend::work_for(JobDone done, Tensors results) {
  if (coalescing_) coalescing_->push_back(done);
  return c10::make_intrusive<JobWork>(std::vector{std::move(done)}, std::move(results));
}

int HcclBackend::checked_rank(const char* call, std::int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "hccl ", call, ": expected a rank from 0 to ",
                    size_ - 1, ", but got ", rank);
  return static_cast<int>(rank);
}

Tensors HcclBackend::lend_per_rank(const char* call, const Tensors& tensors,
                                   const at::Tensor& like) const {
  TORCH_CHECK_VALUE(std::ssize(tensors) == size_, "hccl ", call, ": expected a list of ", size_,
                    " tensors, one for each rank, but got ", tensors.size());
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    check_alike(call, like, tensor);
    aliases.push_back(lend(call, tensor));
  }
  return aliases;
}

Tensors HcclBackend::lend_parts(const char* call, const at::Tensor& whole,
                                const at::Tensor& part) const {
  check_alike(call, whole, part);
  TORCH_CHECK(whole.numel() == size_ * part.numel(), "hccl ", call, ": one tensor must hold ",
              size_, " times the elements of the other, but they have sizes ", whole.sizes(),
              " and ", part.sizes());
  const at::Tensor alias = lend_contiguous(call, whole);
  return split_rows(alias.is_contiguous() ? alias.view(-1) : alias, {});
}

Tensors HcclBackend::split_rows(const at::Tensor& tensor, const Splits& splits) const {
  TORCH_CHECK(tensor.dim() > 0, "hccl: a tensor of rank 0 cannot be split among ranks");
  if (splits.empty()) {
    TORCH_CHECK(tensor.size(0) % size_ == 0,
                "hccl: Tensor's dim 0 does not divide equally across group size: ", tensor.size(0),
                " among ", size_, " ranks");
    return tensor.tensor_split(size_);
  }
  TORCH_CHECK(std::ssize(splits) == size_,
              "hccl: Number of tensor splits not equal to group size: ", splits.size(), " for ",
              size_, " ranks");
  return tensor.split_with_sizes(splits);
}

class HcclCommunicator final : public Communicator {
 public:
  HcclCommunicator(const char* op, c10::intrusive_ptr<HcclBackend> backend)
      : op_(op), backend_(std::move(backend)) {}

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  void sum(const at::Tensor& values) override {
    start([alias = lend(op_, values)](const Collectives& group) {
      group.all_reduce(alias, {ReduceOp::SUM});
    })->wait();
  }

  void exchange(const std::string& name, const Tensors& outputs, const Tensors& inputs) override {
    start([name, received = backend_->lend_per_rank(op_, outputs, inputs[0]),
           sent = backend_->lend_per_rank(op_, inputs, inputs[0])](const Collectives& group) {
      group.exchange(name, received, sent);
    })->wait();
  }

  void withdraw() override {
    start([name = c10::str(op_, " with bad input"), nothing = Tensors(size())](
              const Collectives& group) { group.exchange(name, nothing, nothing); });
  }

 private:
  WorkPtr start(Collective run) const {
    return backend_->enqueue(op_, {}, c10d::kUnsetTimeout, std::move(run));
  }

  const char* op_;
  c10::intrusive_ptr<HcclBackend> backend_;
};

std::unique_ptr<Communicator> find_communicator(const char* op, const std::string& name) {
  c10::intrusive_ptr<c10d::Backend> backend;
  try {
    backend = c10d::resolve_process_group(name)->getBackend(c10::DeviceType::PrivateUse1);
  } catch (const c10::Error&) {
    return nullptr;
  }
  if (dynamic_cast<HcclBackend*>(backend.get()) == nullptr) return nullptr;
  return std::make_unique<HcclCommunicator>(
      op, c10::static_intrusive_pointer_cast<HcclBackend>(std::move(backend)));
}

}  // namespace foothill::npu
