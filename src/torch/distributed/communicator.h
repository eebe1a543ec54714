// An hccl group as the fused operators see it, without PyTorch's slow distributed headers.

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace foothill::npu {

/// Its calls take contiguous npu tensors, and keep their place among the group's other collectives.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Replaces the values by their sum over the ranks.
  virtual void sum(const at::Tensor& values) = 0;
  /// Sends `inputs[r]` to rank r and fills `outputs[r]` from it. Ranks whose `name`s differ throw.
  virtual void exchange(const std::string& name, const std::vector<at::Tensor>& outputs,
                        const std::vector<at::Tensor>& inputs) = 0;
  /// Takes the place of a collective, so that the ranks that wait in it throw. It does not wait.
  virtual void withdraw() = 0;
};

/// The group that `get_hccl_comm_name` calls `name`, or null. Errors name `op`, which must outlive
/// the group.
std::unique_ptr<Communicator> find_communicator(const char* op, const std::string& name);

}  // namespace foothill::npu
