#include "torch/device/hazards/stream_order.h"

#include <optional>
#include <string>

#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/storage.h"
#include "torch/device/memory/write_log.h"
#include "torch/device/runtime/backlog.h"
#include "torch/device/runtime/ivalues.h"
#include "torch/device/runtime/streams.h"

namespace foothill::npu {
namespace {

thread_local bool is_unchecked = false;

WriteLog::Extent extent_of(const at::Tensor& tensor) {
  const auto size = static_cast<std::int64_t>(tensor.itemsize());
  const std::int64_t first = tensor.storage_offset() * size;
  if (tensor.is_non_overlapping_and_dense())
    return {first, first + tensor.numel() * size - 1, true};
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return {first, first + elements * size - 1, false};
}

/// Null unless the tensor is a plain view of some bytes of an npu.
WriteLog* log_of(const at::Tensor& tensor) {
  WriteLog* log = write_log(tensor.unsafeGetTensorImpl()->unsafe_storage());
  return log != nullptr && !tensor.is_nested() && tensor.numel() > 0 ? log : nullptr;
}

std::string described(c10::StreamId stream) {
  return stream == 0 ? "the default stream" : c10::str("stream ", stream);
}

}  // namespace

void note_write(const at::Tensor& tensor) {
  if (has_used_streams() && is_unchecked) return;
  if (WriteLog* log = log_of(tensor)) log->add(stream_on(tensor.device()), extent_of(tensor));
}

void note_write(const c10::Storage& storage) {
  if (WriteLog* log = write_log(storage)) {
    log->begin(has_used_streams() ? stream_on(storage.device()).id() : 0);
  }
}

UncheckedOrder::UncheckedOrder() { is_unchecked = true; }

UncheckedOrder::~UncheckedOrder() { is_unchecked = false; }

void check_order(std::string_view op, const at::Tensor& tensor) {
  if (!has_used_streams() || has_reported_race() || is_unchecked) return;
  WriteLog* log = log_of(tensor);
  if (log == nullptr) return;
  if (has_backlog()) wait_for_turn(tensor.device().index());
  const c10::Stream user = stream_on(tensor.device());
  const std::optional<c10::StreamId> writer = log->unfinished(user, extent_of(tensor));
  if (!writer) return;
  report_race(
      {"stream", CompositeScope::current() != nullptr ? CompositeScope::current() : op,
       c10::str("a tensor written on ", described(*writer), " is used on ", described(user.id()),
                " with no wait between, so a chip may not have finished writing it"),
       "Call wait_stream or wait_event on the stream that uses it, or synchronize first."});
}

void check_order(std::string_view op, c10::ArrayRef<c10::IValue> arguments) {
  if (!has_used_streams()) return;
  begin_call();
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { check_order(op, tensor); });
  }
}

}  // namespace foothill::npu
