#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace foothill::npu {

struct Step;

/// Operator calls captured once and replayed on the same buffers: torch.npu.NPUGraph.
class Graph {
 public:
  /// New values for list arguments, by name.
  using Lengths = std::map<std::string, std::optional<std::vector<std::int64_t>>>;

  Graph();
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// A pool is only a name, since a graph holds no memory that another could share.
  static c10::MempoolId_t new_pool();

  void capture_begin(c10::MempoolId_t pool);
  void capture_end();
  void replay();
  void reset();
  c10::MempoolId_t pool() const;
  /// One line for each operator call.
  std::string describe() const;

  /// During capture, ends a run of steps and starts the next. Returns the number of the one ended.
  std::size_t end_group();
  /// The operators called between these two replace those of a group.
  void update_begin(std::size_t group);
  void update_end();

  /// Changes the sequence lengths of the attention operators: one entry for each, or one for all.
  void update_lengths(const std::vector<Lengths>& updates);

 private:
  enum class State : std::uint8_t { kEmpty, kCapturing, kUpdating, kReady };

  void require_ready(const char* method) const;

  State state_ = State::kEmpty;
  std::vector<std::vector<Step>> groups_;
  std::size_t updated_group_ = 0;
  std::optional<c10::Stream> stream_;
  c10::MempoolId_t pool_;
  std::mutex replay_mutex_;  // Buffers hold the state of one replay.
};

}  // namespace foothill::npu
