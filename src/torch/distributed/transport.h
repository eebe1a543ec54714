#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace c10d {
class Backend;
}

namespace foothill::npu {

/// What carries contiguous CPU tensors between the ranks of a group.
class Transport {
 public:
  using Timeout = std::chrono::milliseconds;
  /// Waits for a transfer. It holds the tensor, which is never touched once this is destroyed.
  using Wait = std::function<void(Timeout)>;
  /// Messages between two ranks arrive in order within a channel.
  enum class Channel : std::uint8_t { kCollective, kFromSender, kFromReceiver, kUnused };

  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// The two ends must agree on the size beforehand.
  virtual Wait start_send(const at::Tensor& bytes, int to, Channel channel) = 0;
  virtual Wait start_receive(const at::Tensor& bytes, int from, Channel channel) = 0;
  /// Lets a small transfer go on for as long as the group lasts, with nobody waiting for it.
  virtual void leave(Wait wait) = 0;

  virtual void broadcast(const at::Tensor& bytes, int root, Timeout timeout) = 0;
  virtual void all_reduce(const at::Tensor& values, c10d::ReduceOp::RedOpType op,
                          Timeout timeout) = 0;

  /// Closes every connection, so that the ranks that wait for this one fail at once.
  virtual void disconnect() = 0;
};

std::shared_ptr<Transport> gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace foothill::npu
