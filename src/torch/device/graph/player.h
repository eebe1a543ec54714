#pragma once

#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "torch/device/graph/node.h"
#include "torch/device/runtime/in_flight.h"

namespace foothill::npu {

/// The part of a generator's sequence that a capture drew from.
struct RandomRange {
  at::Generator generator;
  std::uint64_t first;
  std::uint64_t length;
};

/// One run of recorded nodes. It holds their intermediate values.
class Player {
 public:
  /// Takes fresh numbers for `ranges`. Draws that were equal at capture are then equal again, as
  /// those of a checkpoint's two passes must be. Without a range, a step draws what it drew then.
  explicit Player(const std::vector<RandomRange>& ranges = {});

  /// False if the node waits for an event that has not been recorded yet.
  bool play(const Node& node, c10::Stream stream, InFlight& in_flight);

 private:
  struct Intermediate {
    c10::Storage storage;
    std::size_t uses_left;
  };
  struct Shift {
    at::Generator generator;
    std::uint64_t seed;
    std::uint64_t distance;
  };

  void call(const Step& step, InFlight& in_flight);
  at::Tensor bind(const Step& step, const View& view);
  void store(const Step& step, const at::Tensor& result, const View& view);
  RandomStream stream_for(const Draw& draw) const;

  std::unordered_map<const Buffer*, Intermediate> intermediates_;
  std::vector<Shift> shifts_;
};

}  // namespace foothill::npu
