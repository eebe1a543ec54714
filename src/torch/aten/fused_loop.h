// Several of PyTorch's operators as one, which torch.compile makes of a graph.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <vector>

#include "kernels/elementwise/program.h"

namespace foothill::npu {

class FusedLoop : public torch::CustomClassHolder {
 public:
  struct Input {
    c10::ScalarType dtype;
    std::int64_t rank;
    std::string reader;  ///< The first operator that reads it, in whose name a race is reported.
  };

  struct Output {
    c10::ScalarType dtype;
    /// Its axes as they lie in memory, the outermost first. The last is the last.
    std::vector<std::int64_t> order;
  };

  /// `exact_gelu` is the form that the program has for a GELU whose form the chip chooses.
  FusedLoop(fusion::Program program, std::vector<Input> inputs, std::vector<Output> outputs,
            std::optional<bool> exact_gelu);

  /// Whether the loop would do what its operators do. If not, the caller must run those.
  bool accepts(at::TensorList tensors) const;

  /// Goes through the dispatcher, so that a graph records it and a blocked stream puts it off.
  std::vector<at::Tensor> call(const std::vector<at::Tensor>& tensors,
                               const std::vector<double>& numbers);

  /// The operator's kernel. It trusts nothing that it is given.
  std::vector<at::Tensor> run(at::TensorList tensors, c10::ArrayRef<double> numbers) const;

 private:
  bool can_read(at::TensorList tensors) const;

  fusion::Program program_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::optional<bool> exact_gelu_;
};

}  // namespace foothill::npu
