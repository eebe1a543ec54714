#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <unordered_map>

namespace foothill::npu {

/// Makes PyTorch save an npu tensor's format with it, in upstream's words, and restore it.
void install_serialization();

/// What a checkpoint holds of a tensor besides its shape and storage, the format included.
std::unordered_map<std::string, bool> tensor_metadata(const at::Tensor& tensor);
void set_tensor_metadata(const at::Tensor& tensor, std::unordered_map<std::string, bool> metadata);

}  // namespace foothill::npu
