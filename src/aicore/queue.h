#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "aicore/core.h"

namespace foothill::aicore {

/// A TBuf's bytes.
Tensor reserve_scratch(Core& core, Position position, std::int64_t size);

/// Buffers that go round between a pipe that fills them and one that drains them. The second waits
/// for the first from enqueue() to dequeue(), and the first for the second from release() to
/// allocate().
class Queue {
 public:
  /// `count` buffers of `size` bytes, of which `depth` may be queued at once.
  Queue(Core& core, Position from, Position to, std::int64_t depth, std::int64_t count,
        std::int64_t size);

  Tensor allocate(Core& core, Element type);
  void enqueue(Core& core, const Tensor& tensor);
  Tensor dequeue(Core& core, Element type);
  void release(Core& core, const Tensor& tensor);

  std::int64_t queued() const { return std::ssize(queued_); }
  std::int64_t idle() const { return std::ssize(idle_); }

 private:
  using Buffers = std::vector<std::shared_ptr<Buffer>>;

  Tensor take(Core& core, Buffers& from, Pipe waiter, Element type);
  bool is_held(Core& core, const Tensor& tensor) const;

  Pipe producer_;
  Pipe consumer_;
  std::int64_t depth_;
  std::int64_t size_ = 0;
  Tensor storage_;
  Buffers all_;
  Buffers idle_;  ///< Oldest first, as is the next.
  Buffers queued_;
};

}  // namespace foothill::aicore
