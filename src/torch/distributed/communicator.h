// An hccl group as the fused operators see it, without PyTorch's slow distributed headers.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace foothill::npu {

/// Its calls take contiguous npu tensors, and keep their place among the group's other collectives.
/// They wait, and throw a DistBackendError if the ranks disagree, as on their `remark`s.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The size of the buffer through which a chip would send.
  virtual std::int64_t buffer_megabytes() const = 0;

  /// Replaces the values by their sum over the ranks.
  virtual void sum(const std::string& remark, const at::Tensor& values) = 0;
  /// Sends `inputs[r]` to rank r and fills `outputs[r]` from it.
  virtual void exchange(const std::string& remark, const std::vector<at::Tensor>& outputs,
                        const std::vector<at::Tensor>& inputs) = 0;
  /// Takes the place of a collective, so that the ranks that wait in it throw. It does not wait.
  virtual void withdraw() = 0;
  /// Throws if earlier work of the group has failed, and the program has not heard of it.
  virtual void report_pending_failures() = 0;
};

/// The group that `get_hccl_comm_name` calls `name`, or null. Errors name `op`.
std::unique_ptr<Communicator> find_communicator(const std::string& op, const std::string& name);

}  // namespace foothill::npu
