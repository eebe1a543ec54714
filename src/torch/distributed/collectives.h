#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace foothill::npu {

using Tensors = std::vector<at::Tensor>;

/// What carries contiguous CPU tensors between the ranks of a group.
class Transport {
 public:
  using Timeout = std::chrono::milliseconds;
  using Wait = std::function<void(Timeout)>;
  /// Messages between two ranks arrive in order within a channel.
  enum class Channel : std::uint8_t { kPointToPoint, kCollective };

  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual Wait start_send(const at::Tensor& bytes, int to, Channel channel) = 0;
  virtual Wait start_receive(const at::Tensor& bytes, int from, Channel channel) = 0;
  virtual void broadcast(const at::Tensor& bytes, int root, Timeout timeout) = 0;
  virtual void all_reduce(const at::Tensor& values, c10d::ReduceOp::RedOpType op,
                          Timeout timeout) = 0;
};

/// A ReduceOp, without the npu tensor that it may hold.
struct Reduction {
  c10d::ReduceOp::RedOpType op;
  double factor = 1;  // Of PREMUL_SUM.
};

/// Blocking collectives on CPU tensors of any strides.
///
/// Each begins with the ranks telling one another what they are about to do. Where they disagree,
/// all of them throw the same error and the group stays usable; Gloo alone would hang or abort.
class Collectives {
 public:
  Collectives(std::shared_ptr<Transport> transport, Transport::Timeout timeout);

  void barrier() const;
  void broadcast(const at::Tensor& tensor, int root) const;
  void all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  /// Only the root's tensor changes.
  void reduce(const at::Tensor& tensor, Reduction reduction, int root) const;
  void reduce_scatter(const at::Tensor& output, const Tensors& inputs, Reduction reduction) const;

  /// Sends `inputs[r]` to rank r and fills `outputs[r]` from it. An undefined tensor stands for
  /// nothing. All gathers, scatters and all-to-alls are this; `call` says which.
  void exchange(const std::string& call, const Tensors& outputs, const Tensors& inputs) const;

  /// These two return at once, with a function that waits for the transfer.
  std::function<void()> start_send(const at::Tensor& tensor, int to) const;
  std::function<void()> start_receive(const at::Tensor& tensor, int from) const;

 private:
  void agree(const std::string& call, const Tensors& received, const Tensors& sent) const;
  void agree(const std::string& call, const at::Tensor& everywhere) const;
  void transfer(const Tensors& outputs, const Tensors& inputs) const;
  /// May overwrite `values`, which must be contiguous.
  at::Tensor reduced(at::Tensor values, Reduction reduction) const;

  std::shared_ptr<Transport> transport_;
  Transport::Timeout timeout_;
};

}  // namespace foothill::npu
