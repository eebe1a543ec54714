#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch/device/graph/node.h"
#include "torch/device/graph/player.h"

namespace foothill::npu {

/// Turns operator calls into steps, without running them.
class Recorder {
 public:
  /// Notes where a generator stands, for rewind(). Those that calls name are noted anyway.
  void watch(const at::Generator& generator);

  /// Leaves on the stack results that hold no values yet.
  Step record(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  /// torch.tensor hides its work from the dispatcher. Each replay must start from the same values.
  std::optional<Step> record_literal(const at::Tensor& literal);

  /// Fixes the buffers that the program still holds.
  void finish();
  /// Puts the generators back, and tells what was drawn from them.
  std::vector<RandomRange> rewind();

 private:
  struct Seen {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Also keeps the address from being reused.
    std::shared_ptr<Buffer> buffer;
    std::optional<c10::ScalarType> unwritten;  ///< The dtype of a result.
  };

  Step step_for(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  void add_output(Step& step, const at::Tensor& made);
  std::pair<Seen&, bool> see(const at::Tensor& tensor);

  std::unordered_map<const c10::StorageImpl*, Seen> seen_;
  std::vector<RandomRange> ranges_;
};

/// The npus that a call uses.
c10::SmallVector<c10::Device, 2> npus_of(c10::ArrayRef<c10::IValue> arguments);

}  // namespace foothill::npu
