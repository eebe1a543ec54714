// A product for each expert, which several operators describe in their own ways.

#pragma once

#include <optional>

#include "kernels/rowwise/element_steps.h"
#include "torch/ops/core/call.h"
#include "torch/ops/matmul/matrix_stack.h"
#include "torch/ops/matmul/mix_rows.h"

namespace foothill::npu {

enum class ListForm : std::uint8_t { kEnds, kSizes, kIndexedSizes };

/// What an operator calls the parts of its product.
struct ProductNames {
  const char* weight = "weight";
  const char* bias = "bias";
  const char* scale = "scale";
  const char* per_token_scale = "per_token_scale";
};

/// npu_grouped_matmul's arguments. A list that was not given is empty.
struct GroupedProduct {
  Tensors x;
  Tensors weight;
  Tensors bias = {};
  Tensors scale = {};
  Tensors offset = {};
  Tensors antiquant_scale = {};
  Tensors antiquant_offset = {};
  Tensors per_token_scale = {};
  ProductNames names = {};
  bool joins_outputs = true;
  bool along_k = false;
  std::optional<ActivationKind> activation = {};
  ListForm form = ListForm::kEnds;
  std::optional<c10::SymInt> list_length = {};
  /// The group list's values, unless they are a meta tensor's.
  std::optional<Integers> list = {};

  /// Takes the call's int64 tensor `group_list`.
  void read_group_list(const Call& call, ListForm list_form);
  void set_group_list(Integers values, ListForm list_form);

  /// Whether one tensor holds the weights of all experts, and so their biases and scales.
  bool stacked() const { return weight[0].dim() == 3; }
  /// Whether the group list cuts one x, and does not just repeat the sizes of several.
  bool cuts_x() const { return list_length.has_value() && x.size() == 1; }
  bool is_a8w4() const {
    return x[0].scalar_type() == at::kChar && weight[0].scalar_type() == at::kInt;
  }
  c10::SymInt experts() const {
    return stacked() ? weight[0].sym_size(0) : static_cast<std::int64_t>(weight.size());
  }
  const at::Tensor& weight_of(std::size_t expert) const { return weight[stacked() ? 0 : expert]; }
};

/// A list that holds the tensor, or nothing if it is undefined.
inline Tensors list_of(const at::Tensor& tensor) {
  return tensor.defined() ? Tensors{tensor} : Tensors();
}

/// An int32 weight holds int4 values.
Packing packing_of(const at::Tensor& weight);
c10::SymInt depth_of(const at::Tensor& weight);
c10::SymInt width_of(const at::Tensor& weight);

/// Checks that x, the weights and the length of the group list fit together.
void check_grouped_operands(const Call& check, const GroupedProduct& product);

/// Checks a list with a value for each column of each weight, perhaps for each block of its rows.
void check_per_column(const Call& check, const GroupedProduct& product, const char* argument,
                      const Tensors& list, Dtypes dtypes, bool in_blocks = false);

/// Checks the bias, scales and offset of integer operands whose result is a float.
void check_integer_factors(const Call& check, const GroupedProduct& product);

/// Rows of x, or along k its columns, that meet one weight.
struct ExpertGroup {
  std::int64_t expert;
  std::int64_t first;
  std::int64_t count;
};

/// Throws unless they fit in x. The call must have values.
std::vector<ExpertGroup> groups_of(const Call& check, const GroupedProduct& product);

/// The operands and every factor have been checked. Rows that no group covers become zeros.
Tensors multiply_groups(const Call& call, const GroupedProduct& product, c10::ScalarType dtype);

/// The arguments that say what tensors of bytes hold. Each is None or a dtype's number.
struct SmallFloatTypes {
  c10::IValue x;
  c10::IValue weight;
  c10::IValue scale;
  c10::IValue per_token_scale;
};

bool has_small_floats(const GroupedProduct& product);

/// Checks and multiplies one x that the list cuts into rows, in any form that npu_quant_matmul has,
/// or for a 16-bit x npu_weight_quant_batchmatmul.
at::Tensor multiply_small_float_groups(const Call& call, const GroupedProduct& product,
                                       const SmallFloatTypes& types, c10::ScalarType dtype);

}  // namespace foothill::npu
