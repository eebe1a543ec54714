// npu_grouped_matmul: a product for each expert, in floats, in integers, or with integer weights.

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/gemm/scaled_weights.h"
#include "kernels/rowwise/activation.h"
#include "kernels/table.h"
#include "support/memory.h"
#include "support/parallel.h"
#include "support/quant_param.h"
#include "torch/device/format.h"
#include "torch/ops/integers.h"
#include "torch/ops/kernel_call.h"
#include "torch/ops/matrix_stack.h"
#include "torch/ops/quantized_tensor.h"

namespace foothill::npu {
namespace {

using at::Tensor;
using at::TensorList;
using OptionalList = std::optional<TensorList>;
using OptionalInt = std::optional<std::int64_t>;

constexpr const char* kOp = "npu_grouped_matmul";
constexpr std::size_t kMostTensors = 128;
constexpr std::int64_t kMostGroups = 1024;

enum class Arithmetic : std::uint8_t { kFloat, kInteger, kScaledWeights };
enum class ListForm : std::uint8_t { kEnds, kSizes, kIndexedSizes };

/// The arguments that both overloads share. A list that was not given is empty.
struct Call {
  TensorList x;
  TensorList weight;
  TensorList bias;
  TensorList scale;
  TensorList antiquant_scale;
  TensorList antiquant_offset;
  TensorList per_token_scale;
  std::int64_t split_item;
  OptionalInt output_dtype;
  bool along_k = false;
  std::optional<Curve> activation = {};
  ListForm form = ListForm::kEnds;
  std::optional<c10::SymInt> list_length = {};
  /// The group list's values, unless they are a meta tensor's.
  std::optional<std::vector<std::int64_t>> list = {};

  bool joins_outputs() const { return split_item >= 2; }
  /// Whether one tensor holds the weights of all experts, and so their biases and scales.
  bool stacked() const { return weight[0].dim() == 3; }
  /// Whether the group list cuts one x, and does not just repeat the sizes of several.
  bool cuts_x() const { return list_length.has_value() && x.size() == 1; }
  c10::SymInt experts() const {
    return stacked() ? weight[0].sym_size(0) : static_cast<std::int64_t>(weight.size());
  }
  const Tensor& weight_of(std::size_t expert) const { return weight[stacked() ? 0 : expert]; }
};

/// Rows of x, or along k its columns, that meet one weight.
struct Group {
  std::int64_t expert;
  std::int64_t first;
  std::int64_t count;
};

TensorList given(const OptionalList& list) { return list.value_or(TensorList()); }

Packing packing_of(const Tensor& weight) {
  if (weight.scalar_type() != at::kInt) return Packing::kNone;
  const bool transposed = weight.sym_stride(-2) == 1 && weight.sym_stride(-1) != 1;
  return transposed ? Packing::kSecondLastAxis : Packing::kLastAxis;
}

c10::SymInt depth_of(const Tensor& weight) {
  return weight.sym_size(-2) * (packing_of(weight) == Packing::kSecondLastAxis ? 8 : 1);
}

c10::SymInt width_of(const Tensor& weight) {
  return weight.sym_size(-1) * (packing_of(weight) == Packing::kLastAxis ? 8 : 1);
}

bool is_float(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat;
}

Checks checks_for(const Call& call) {
  TORCH_CHECK(!call.x.empty() && !call.weight.empty(), kOp,
              ": Invalid inputs: neither x nor weight could be empty.");
  for (const TensorList list : {call.x, call.weight, call.bias, call.scale, call.antiquant_scale,
                                call.antiquant_offset, call.per_token_scale}) {
    TORCH_CHECK(std::ranges::all_of(list, &Tensor::defined), kOp,
                ": lists must hold tensors, but one holds None");
    TORCH_CHECK(list.size() <= kMostTensors, kOp, ": a list may hold at most ", kMostTensors,
                " tensors, but got ", list.size());
  }
  return {kOp, "x", call.x[0]};
}

Arithmetic checked_arithmetic(const Call& call) {
  const c10::ScalarType x = call.x[0].scalar_type();
  const c10::ScalarType weight = call.weight[0].scalar_type();
  const bool integer_weight = weight == at::kChar || weight == at::kInt;
  if (x == weight && (integer_weight || is_float(x))) {
    return integer_weight ? Arithmetic::kInteger : Arithmetic::kFloat;
  }
  if (integer_weight && (x == at::kHalf || x == at::kBFloat16)) return Arithmetic::kScaledWeights;
  const bool small_floats = c10::isFloat8Type(x) || c10::isFloat8Type(weight) || x == at::kByte;
  TORCH_CHECK_NOT_IMPLEMENTED(!small_floats && !(x == at::kChar && weight == at::kInt), kOp,
                              ": an x of ", dtype_name(x), " with a weight of ", dtype_name(weight),
                              " is not implemented");
  TORCH_CHECK(false, kOp, ": x and weight must share a float type, int8 or int32, or be 16-bit ",
              "floats and integers, but got ", dtype_name(x), " and ", dtype_name(weight));
}

void check_counts(const Call& call) {
  TORCH_CHECK(call.split_item >= 0 && call.split_item <= 3, kOp, ": Invalid value of split_item [",
              call.split_item, "], which should only be one of 0/1/2/3.");
  const auto inputs = static_cast<std::int64_t>(call.x.size());
  TORCH_CHECK(!call.stacked() || call.weight.size() == 1, kOp,
              ": a weight of 3 dimensions must be the only one, but got ", call.weight.size());
  TORCH_CHECK(call.cuts_x() || call.experts() == inputs, kOp, ": unless group_list cuts a single ",
              "x, the num of x tensors must equal the num of weights, but got ", inputs, " and ",
              call.experts());
  if (call.along_k && call.joins_outputs()) {
    TORCH_CHECK(call.cuts_x() && call.weight.size() == 1 && !call.stacked(), kOp, ": group_type 2 ",
                "with split_item 2 or 3 needs one x, one weight of 2 dimensions and a group_list");
  } else if (call.list_length && (call.form != ListForm::kIndexedSizes || !call.joins_outputs())) {
    TORCH_CHECK(*call.list_length == call.experts(), kOp, ": group_list must have an entry for ",
                "each of the ", call.experts(), " weights, but has ", *call.list_length);
  }
  if (!call.list_length) return;
  TORCH_CHECK(*call.list_length > 0 && *call.list_length <= kMostGroups, kOp,
              ": group_list must have 1 to ", kMostGroups, " groups, but got ", *call.list_length);
  TORCH_CHECK(call.joins_outputs() || (inputs == 1 && call.form == ListForm::kEnds), kOp,
              ": with split_item 0 or 1, a group_list needs a single x and group_list_type 0");
}

void check_inner_size(const char* argument, const Tensor& tensor) {
  const bool transposed = tensor.sym_stride(-2) == 1 && tensor.sym_stride(-1) != 1;
  TORCH_CHECK(tensor.sym_size(transposed ? -2 : -1) <= kMostLastDimension, kOp,
              ": the innermost dimension of ", argument, " must be at most ", kMostLastDimension,
              ", but got shape ", tensor.sym_sizes());
}

void check_weight_format(const Tensor& weight) {
  if (!is_nz(format_of(weight))) return;
  const std::int64_t inner = weight.scalar_type() == at::kChar ? 32 : 16;
  const bool transposed = weight.stride(-1) != 1;
  const std::int64_t k_step = transposed ? inner : 16;
  const std::int64_t n_step = transposed ? 16 : inner;
  TORCH_CHECK(depth_of(weight) % k_step == 0 && width_of(weight) % n_step == 0, kOp,
              ": an NZ weight needs K in multiples of ", k_step, " and N in multiples of ", n_step,
              ", but got K = ", depth_of(weight), " and N = ", width_of(weight));
}

void check_operands(const Checks& check, const Call& call) {
  const Tensor& first = call.weight[0];
  check.rank("weight", first, 2, 3);
  check_counts(call);
  for (const Tensor& weight : call.weight) {
    check.tensor("each weight", weight, {first.scalar_type()});
    check.rank("each weight", weight, first.dim(), first.dim());
    check_inner_size("weight", weight);
    check_weight_format(weight);
    TORCH_CHECK(!call.joins_outputs() || width_of(weight) == width_of(first), kOp,
                ": with split_item 2 or 3 the weights must have one N, but got ", width_of(first),
                " and ", width_of(weight));
  }
  for (const Tensor& x : call.x) {
    check.tensor("each x", x, {call.x[0].scalar_type()});
    check.rank("x", x, 2, call.joins_outputs() || call.list_length ? 2 : 6);
    check_inner_size("x", x);
  }
  if (call.along_k && !call.joins_outputs()) return;  // The group list gives these depths.
  for (std::size_t i = 0; i < std::max(call.x.size(), call.weight.size()); ++i) {
    const Tensor& x = call.x[call.x.size() == 1 ? 0 : i];
    TORCH_CHECK(
        x.sym_size(-1) * (x.scalar_type() == at::kInt ? 8 : 1) == depth_of(call.weight_of(i)), kOp,
        ": x and weight must have the same K, but got shapes ", x.sym_sizes(), " and ",
        call.weight_of(i).sym_sizes());
  }
}

/// A list with a value for each column of each weight, perhaps for each block of its rows.
void check_per_column(const Checks& check, const Call& call, const char* argument, TensorList list,
                      std::initializer_list<c10::ScalarType> dtypes, bool in_blocks = false) {
  TORCH_CHECK(list.empty() || list.size() == call.weight.size(), kOp, ": ", argument,
              " must have as many tensors as weight, ", call.weight.size(), ", but got ",
              list.size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    check.tensor(argument, list[i], dtypes);
    check.tensor(argument, list[i], {list[0].scalar_type()});
    c10::SymDimVector shape;
    if (call.stacked()) shape.push_back(call.experts());
    if (in_blocks && list[i].dim() == call.weight[i].dim()) shape.push_back(list[i].sym_size(-2));
    shape.push_back(width_of(call.weight[i]));
    check.shape(argument, list[i], {shape});
  }
}

void check_absent(const char* argument, TensorList list, const char* why) {
  TORCH_CHECK(list.empty(), kOp, ": ", argument, " must be None ", why);
}

c10::ScalarType checked_output(const Checks& check, const Call& call,
                               std::initializer_list<c10::ScalarType> allowed) {
  const auto own = static_cast<std::int64_t>(call.x[0].scalar_type());
  return checked_dtype(check, "output_dtype (by default that of x)",
                       call.output_dtype.value_or(own), allowed);
}

void check_weight_scales(const Checks& check, const Call& call) {
  const c10::ScalarType dtype = call.x[0].scalar_type();
  const bool int4 = call.weight[0].scalar_type() == at::kInt;
  TORCH_CHECK(!call.antiquant_scale.empty(), kOp,
              ": an integer weight beside a float x needs antiquant_scale, but got None");
  check_per_column(check, call, "antiquant_scale", call.antiquant_scale, {dtype}, int4);
  check_per_column(check, call, "antiquant_offset", call.antiquant_offset, {dtype}, int4);
  for (std::size_t i = 0; i < call.weight.size(); ++i) {
    const Tensor& scale = call.antiquant_scale[i];
    check.not_empty("an integer weight", call.weight[i]);
    if (!call.antiquant_offset.empty()) {
      check.shape("antiquant_offset", call.antiquant_offset[i], {scale.sym_sizes()});
    }
    if (scale.dim() != call.weight[i].dim()) continue;
    const c10::SymInt k = depth_of(call.weight[i]);
    const c10::SymInt blocks = scale.sym_size(-2);
    TORCH_CHECK(blocks > 0 && k % blocks == 0, kOp, ": the number of groups in antiquant_scale ",
                "must divide K = ", k, ", but got ", blocks);
    TORCH_CHECK_NOT_IMPLEMENTED(blocks == 1 || k / blocks % 32 == 0, kOp, ": an antiquant_scale ",
                                "whose groups are no multiple of 32 long is not implemented");
  }
}

c10::ScalarType checked_integer_output(const Checks& check, const Call& call) {
  const bool int4 = call.x[0].scalar_type() == at::kInt;
  const c10::ScalarType out =
      int4 ? checked_output(check, call, {at::kHalf, at::kBFloat16})
           : checked_output(check, call, {at::kChar, at::kInt, at::kHalf, at::kBFloat16});
  TORCH_CHECK(out == at::kInt || !call.scale.empty(), kOp, ": an output of ", dtype_name(out),
              " from integers needs scale, but got None");
  if (int4) {
    TORCH_CHECK_NOT_IMPLEMENTED(call.scale[0].dim() != call.weight[0].dim(), kOp,
                                ": a scale for each block of K is not implemented");
    check_absent("bias", call.bias, "for an int4 x");
    for (const Tensor& weight : call.weight) {
      TORCH_CHECK(depth_of(weight) <= kMaxIntegerDepth, kOp, ": K must be at most ",
                  kMaxIntegerDepth, ", but got ", depth_of(weight));
    }
  }
  if (int4 || out == at::kChar) {
    check_per_column(check, call, "scale", call.scale, {at::kLong, at::kUInt64});
  } else if (out == at::kHalf) {
    check_per_column(check, call, "scale", call.scale, {at::kFloat});
  } else {
    check_per_column(check, call, "scale", call.scale, {at::kBFloat16, at::kFloat});
  }
  if (!is_float(out)) {
    check_per_column(check, call, "bias", call.bias, {at::kInt});
    check_absent("per_token_scale", call.per_token_scale, "for an integer output");
    return out;
  }
  check_per_column(check, call, "bias", call.bias, {at::kInt, at::kFloat, out});
  TORCH_CHECK(call.per_token_scale.empty() || call.per_token_scale.size() == call.x.size(), kOp,
              ": per_token_scale must have as many tensors as x, ", call.x.size(), ", but got ",
              call.per_token_scale.size());
  for (std::size_t i = 0; i < call.per_token_scale.size(); ++i) {
    check.rank("x, beside per_token_scale,", call.x[i], 2, 2);
    check.tensor("per_token_scale", call.per_token_scale[i], {at::kFloat});
    check.shape("per_token_scale", call.per_token_scale[i], {{call.x[i].sym_size(0)}});
  }
  return out;
}

/// Checks the biases and scales, and gives the output's dtype.
c10::ScalarType checked_factors(const Checks& check, const Call& call, Arithmetic arithmetic) {
  TORCH_CHECK(!call.activation || !call.per_token_scale.empty(), kOp,
              ": act_type needs per_token_scale, but got None");
  TORCH_CHECK(call.form != ListForm::kIndexedSizes || call.x[0].scalar_type() == at::kChar, kOp,
              ": group_list_type 2 needs an int8 x, but got ", dtype_name(call.x[0].scalar_type()));
  TORCH_CHECK(!call.along_k || (arithmetic == Arithmetic::kFloat && call.bias.empty()), kOp,
              ": group_type 2 needs float operands and no bias");
  if (arithmetic == Arithmetic::kScaledWeights) {
    check_weight_scales(check, call);
  } else {
    check_absent("antiquant_scale", call.antiquant_scale, "when x and weight have one dtype");
    check_absent("antiquant_offset", call.antiquant_offset, "when x and weight have one dtype");
  }
  if (arithmetic == Arithmetic::kInteger) return checked_integer_output(check, call);
  check_absent("scale", call.scale, "for a float x");
  check_absent("per_token_scale", call.per_token_scale, "for a float x");
  const c10::ScalarType dtype = call.x[0].scalar_type();
  check_per_column(check, call, "bias", call.bias, {dtype == at::kHalf ? at::kHalf : at::kFloat});
  return checked_output(check, call, {dtype});
}

/// The groups that the list describes, which must fit in `total`.
std::vector<Group> listed_groups(const Call& call, std::int64_t total) {
  const std::vector<std::int64_t>& list = *call.list;
  const std::size_t step = call.form == ListForm::kIndexedSizes ? 2 : 1;
  std::vector<Group> groups;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < list.size() / step; ++i) {
    const std::int64_t value = list[i * step + step - 1];
    const std::int64_t base = call.form == ListForm::kEnds ? first : 0;
    TORCH_CHECK(value >= base, kOp, ": group_list holds ",
                call.form == ListForm::kEnds ? "cumulative ends" : "sizes", ", so entry ", i,
                " must be at least ", base, ", but got ", value);
    const std::int64_t count = value - base;
    TORCH_CHECK(count <= total - first, kOp, ": group_list must stay within the ", total,
                call.along_k ? " columns" : " rows", " of x, but group ", i, " takes ", count,
                " from ", first);
    const std::int64_t expert = step == 2 && count > 0 ? list[2 * i] : static_cast<std::int64_t>(i);
    TORCH_CHECK(step == 1 || count == 0 || (expert >= 0 && call.experts() > expert), kOp,
                ": group_list must name one of the ", call.experts(), " weights, but entry ", i,
                " names ", expert);
    groups.push_back({expert, first, count});
    first += count;
  }
  return groups;
}

std::vector<Group> groups_of(const Call& call) {
  if (call.cuts_x()) {
    std::vector<Group> groups = listed_groups(call, call.x[0].size(call.along_k ? 1 : 0));
    for (std::size_t i = 0; call.along_k && !call.joins_outputs() && i < groups.size(); ++i) {
      TORCH_CHECK(call.weight_of(i).size(-2) == groups[i].count, kOp, ": weight ", i, " must have ",
                  "the ", groups[i].count, " rows of its group, but got ",
                  call.weight_of(i).sizes());
    }
    return groups;
  }
  std::vector<Group> groups;
  std::int64_t first = 0;
  for (const Tensor& x : call.x) {
    const c10::IntArrayRef rows = x.sizes().slice(0, x.dim() - 1);
    groups.push_back({std::ssize(groups), first, c10::multiply_integers(rows)});
    first += groups.back().count;
  }
  if (call.list) {
    const auto same = [](const Group& a, const Group& b) {
      return a.expert == b.expert && a.count == b.count;
    };
    TORCH_CHECK(std::ranges::equal(listed_groups(call, first), groups, same), kOp,
                ": beside several x, group_list must give the number of rows of each, but got ",
                c10::IntArrayRef(*call.list));
  }
  return groups;
}

std::vector<Tensor> new_outputs(const Call& call, c10::ScalarType dtype) {
  const Tensor& x = call.x[0];
  std::vector<Tensor> outputs;
  const auto add = [&](c10::SymDimVector shape) {
    shape.push_back(width_of(call.weight_of(outputs.size())));
    outputs.push_back(new_output(shape, dtype, x));
  };
  if (call.along_k && call.joins_outputs()) {
    add({*call.list_length, x.sym_size(0)});
  } else if (call.along_k) {
    while (call.experts() > std::ssize(outputs)) add({x.sym_size(0)});
  } else if (call.joins_outputs()) {
    c10::SymInt rows = 0;
    for (const Tensor& part : call.x) rows += part.sym_size(0);
    add({rows});
  } else if (call.cuts_x()) {
    TORCH_CHECK(call.list, kOp, ": with split_item 0 or 1 the shapes depend on the values of ",
                "group_list, so tracing needs it as a list of ints");
    for (const Group& group : listed_groups(call, x.sym_size(0).guard_int(__FILE__, __LINE__))) {
      add({group.count});
    }
  } else {
    for (const Tensor& part : call.x) add({part.sym_sizes().begin(), part.sym_sizes().end() - 1});
  }
  return outputs;
}

/// Multiplies checked groups.
class Multiplier {
 public:
  Multiplier(const Call& call, const std::vector<Tensor>& outputs, const Context& context)
      : call_(call) {
    for (const Tensor& x : call.x) {
      left_.emplace_back(x.dim() == 2 ? x : x.flatten(0, -2),
                         x.scalar_type() == at::kInt ? Packing::kLastAxis : Packing::kNone);
    }
    for (const Tensor& out : outputs) out_.push_back(mutable_rows_of(out, out.size(-1)));
    for (const Tensor& weight : call.weight) {
      const Tensor& out = outputs[std::min(right_.size(), outputs.size() - 1)];
      right_.emplace_back(weight, packing_of(weight));
      const bool packs = !call.along_k && call.antiquant_scale.empty() && out.numel() > 0;
      packed_.push_back(packs ? packed_weights(right_.back(), out, context) : nullptr);
    }
  }

  /// Rows that no group covers.
  void clear_after(const Group& last) const {
    const MutableMatrix& out = out_[0];
    const std::int64_t end = last.first + last.count;
    if (call_.along_k || !call_.joins_outputs() || end >= out.rows) return;
    std::memset(out.at(end, 0), 0, bytes(out.dtype, (out.rows - end) * out.columns));
  }

  double cycles(const Group& group) const {
    if (!call_.along_k && group.count == 0) return 0;
    const MutableMatrix out = target(group);
    if (out.rows == 0 || out.columns == 0) return 0;
    return 500 + static_cast<double>(left(group).columns * out.columns) *
                     static_cast<double>(out.rows + 8) / 64;
  }

  void run(const Group& group, const Context& context) const {
    const MutableMatrix out = target(group);
    if (!call_.activation) return multiply(group, out, context);
    const Scratch memory(bytes(DType::kFloat32, out.rows * out.columns));
    multiply(group, {memory.data(), DType::kFloat32, out.rows, out.columns}, context);
    activate(*call_.activation, {memory.data(), DType::kFloat32, out.rows, out.columns},
             memory.data(), context);
    kernel_table(context.isa)
        .convert(memory.data(), DType::kFloat32, out.data, out.dtype, out.rows * out.columns);
  }

 private:
  std::int64_t tensor_index(const Group& group) const {
    return call_.weight.size() == 1 ? 0 : group.expert;
  }

  Matrix left(const Group& group) const {
    const Matrix x = left_[call_.cuts_x() ? 0 : group.expert].at({}, 0);
    if (!call_.cuts_x()) return x;
    return call_.along_k ? x.block(0, group.first, x.rows, group.count)
                         : x.block(group.first, 0, group.count, x.columns);
  }

  Matrix right(const Group& group) const {
    const MatrixStack& stack = right_[tensor_index(group)];
    const Matrix weight = stack.at(batch_of(stack.tensor()), group.expert);
    if (!call_.along_k || !call_.joins_outputs()) return weight;
    return weight.block(group.first, 0, group.count, weight.columns);
  }

  MutableMatrix target(const Group& group) const {
    if (!call_.joins_outputs()) return out_[group.expert];
    if (out_[0].rows == 0) return out_[0];
    const std::int64_t m = call_.x[0].size(0);
    return call_.along_k ? out_[0].block(group.expert * m, 0, m, out_[0].columns)
                         : out_[0].block(group.first, 0, group.count, out_[0].columns);
  }

  /// The group's own part of a bias or scale, a row for each block of K. None for an empty list.
  Matrix factors(TensorList list, const Group& group) const {
    if (list.empty()) return {};
    const Tensor& tensor = list[tensor_index(group)];
    const Vector row =
        advanced(vector_of(tensor), call_.stacked() ? group.expert * tensor.stride(0) : 0);
    const bool blocks = tensor.dim() == call_.weight[0].dim();
    return {row.data,
            row.dtype,
            blocks ? tensor.size(-2) : 1,
            tensor.size(-1),
            blocks ? tensor.stride(-2) : 0,
            row.stride};
  }

  Vector per_column(TensorList list, const Group& group) const {
    const Matrix row = factors(list, group);
    return {row.data, row.dtype, row.column_stride};
  }

  /// The scales that a group's 64-bit words hold, and then their offsets.
  std::vector<float> unpacked_scales(const Group& group) const {
    const Tensor& scale = call_.scale[tensor_index(group)];
    const auto* words = static_cast<const std::int64_t*>(scale.const_data_ptr()) +
                        (call_.stacked() ? group.expert * scale.stride(0) : 0);
    const std::int64_t n = scale.size(-1);
    std::vector<float> values(2 * n);
    for (std::int64_t i = 0; i < n; ++i) {
      values[i] = quant_param_scale(words[i * scale.stride(-1)]);
      values[n + i] = quant_param_offset(words[i * scale.stride(-1)]);
    }
    return values;
  }

  void multiply(const Group& group, const MutableMatrix& out, const Context& context) const {
    Epilogue epilogue;
    const Vector bias = per_column(call_.bias, group);
    (bias.dtype == DType::kInt32 ? epilogue.integer_bias : epilogue.bias) = bias;
    if (!call_.per_token_scale.empty()) {
      const Vector scales = vector_of(call_.per_token_scale[call_.cuts_x() ? 0 : group.expert]);
      epilogue.row_scale = advanced(scales, call_.cuts_x() ? group.first * scales.stride : 0);
    }
    std::vector<float> unpacked;
    if (!call_.scale.empty() && call_.scale[0].element_size() == sizeof(std::int64_t)) {
      unpacked = unpacked_scales(group);
      epilogue.column_scale = {unpacked.data()};
      if (out.dtype == DType::kInt8) epilogue.bias = {unpacked.data() + out.columns};
    } else if (out.dtype != DType::kInt32) {
      epilogue.column_scale = per_column(call_.scale, group);
    }

    if (const Matrix scales = factors(call_.antiquant_scale, group); scales.data != nullptr) {
      const Matrix values = right(group);
      matmul_scaled(
          left(group),
          {values, scales, factors(call_.antiquant_offset, group), values.rows / scales.rows}, out,
          epilogue, context);
    } else if (const auto& packed = packed_[tensor_index(group)]) {
      matmul(left(group), (*packed)[call_.stacked() ? group.expert : 0], out, epilogue, context);
    } else {
      matmul(left(group), right(group), out, epilogue, context);
    }
  }

  const Call& call_;
  std::vector<MatrixStack> left_;
  std::vector<MatrixStack> right_;
  std::vector<std::shared_ptr<const PackedStack>> packed_;
  std::vector<MutableMatrix> out_;
};

void multiply_groups(const Call& call, const std::vector<Tensor>& outputs) {
  const std::vector<Group> groups = groups_of(call);
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const Context context = kernel_context();
  const Multiplier multiplier(call, outputs, context);
  multiplier.clear_after(groups.back());

  // Routing is uneven. A group that would hold up its thread gets them all, and the rest share.
  double total = 0;
  for (const Group& group : groups) total += multiplier.cycles(group);
  std::vector<Group> small;
  double small_total = 0;
  for (const Group& group : groups) {
    const double cycles = multiplier.cycles(group);
    if (cycles * 4 * context.threads > total) {
      multiplier.run(group, context);
    } else if (cycles > 0) {
      small.push_back(group);
      small_total += cycles;
    }
  }
  if (small.empty()) return;
  for_each_job(context, std::ssize(small), small_total / static_cast<double>(small.size()),
               [&](std::int64_t i, const Context& where) { multiplier.run(small[i], where); });
}

std::vector<Tensor> checked_product(const Checks& check, const Call& call) {
  const Arithmetic arithmetic = checked_arithmetic(call);
  check_operands(check, call);
  std::vector<Tensor> outputs = new_outputs(call, checked_factors(check, call, arithmetic));
  if (!call.x[0].is_meta()) multiply_groups(call, outputs);
  return outputs;
}

void check_reserved(const OptionalList& offset, const OptionalList& activation_input,
                    const OptionalList& activation_quant_scale,
                    const OptionalList& activation_quant_offset) {
  TORCH_CHECK_NOT_IMPLEMENTED(given(offset).empty(), kOp, ": offset is not implemented");
  check_absent("activation_input", given(activation_input), "on every chip");
  check_absent("activation_quant_scale", given(activation_quant_scale), "on every chip");
  check_absent("activation_quant_offset", given(activation_quant_offset), "on every chip");
}

std::optional<Curve> checked_activation(std::int64_t act_type) {
  switch (act_type) {
    case 0:
      return std::nullopt;
    case 1:
      return Curve::kRelu;
    case 2:
      return Curve::kGeluTanh;
    case 4:
      return Curve::kFastGelu;
    case 5:
      return Curve::kSilu;
    default:
      TORCH_CHECK(false, kOp, ": act_type must be 0, 1, 2, 4 or 5, but got ", act_type);
  }
}

/// Such an argument says that bytes hold a small float, or repeats the tensors' own dtype.
void check_own_dtype(const char* argument, OptionalInt dtype, TensorList list) {
  if (!dtype || list.empty()) return;
  const auto type = element_type(*dtype);
  TORCH_CHECK_NOT_IMPLEMENTED(type && type->name == element_type(list[0].scalar_type()).name, kOp,
                              ": a ", argument, " other than the tensor's own is not implemented");
}

std::vector<Tensor> grouped_matmul(
    TensorList x, TensorList weight, OptionalList bias, OptionalList scale, OptionalList offset,
    OptionalList antiquant_scale, OptionalList antiquant_offset, OptionalList per_token_scale,
    const std::optional<Tensor>& group_list, OptionalList activation_input,
    OptionalList activation_quant_scale, OptionalList activation_quant_offset,
    OptionalInt split_item, OptionalInt group_type, OptionalInt group_list_type,
    OptionalInt act_type, c10::OptionalIntArrayRef /*tuning_config, a hint for the chip's tiling*/,
    OptionalInt output_dtype, OptionalInt x_dtype, OptionalInt weight_dtype,
    OptionalInt scale_dtype, OptionalInt per_token_scale_dtype) {
  TORCH_CHECK(group_type, kOp, ": Requires manual passing group_type, current is None.");
  TORCH_CHECK(group_type == -1 || group_type == 0 || group_type == 2, kOp,
              ": The group type must be -1, 0 or 2, but now is [", *group_type, "]");
  Call call{x,
            weight,
            given(bias),
            given(scale),
            given(antiquant_scale),
            given(antiquant_offset),
            given(per_token_scale),
            split_item.value_or(0),
            output_dtype};
  const Checks check = checks_for(call);
  check_reserved(offset, activation_input, activation_quant_scale, activation_quant_offset);
  check_own_dtype("x_dtype", x_dtype, x);
  check_own_dtype("weight_dtype", weight_dtype, weight);
  check_own_dtype("scale_dtype", scale_dtype, call.scale);
  check_own_dtype("per_token_scale_dtype", per_token_scale_dtype, call.per_token_scale);
  call.activation = checked_activation(act_type.value_or(0));
  const std::int64_t form = group_list_type.value_or(0);
  TORCH_CHECK(form >= 0 && form <= 2, kOp, ": group_list_type must be 0, 1 or 2, but got ", form);

  const Tensor& list = or_undefined(group_list);
  TORCH_CHECK(group_type != -1 || (!list.defined() && !call.joins_outputs()), kOp,
              ": group_type -1 needs split_item 0 or 1 and no group_list");
  call.along_k = group_type == 2 && (list.defined() || call.joins_outputs());
  if (list.defined()) {
    call.form = static_cast<ListForm>(form);
    const std::int64_t rank = call.form == ListForm::kIndexedSizes ? 2 : 1;
    check.tensor("group_list", list, {at::kLong});
    check.rank("group_list", list, rank, rank);
    if (rank == 2) check.shape("group_list", list, {{list.sym_size(0), 2}});
    call.list_length = list.sym_size(0);
    if (!list.is_meta()) call.list = integers_of(list);
  }
  return checked_product(check, call);
}

std::vector<Tensor> grouped_matmul_by_list(
    TensorList x, TensorList weight, OptionalList bias, OptionalList scale, OptionalList offset,
    OptionalList antiquant_scale, OptionalList antiquant_offset, OptionalList per_token_scale,
    c10::OptionalIntArrayRef group_list, OptionalList activation_input,
    OptionalList activation_quant_scale, OptionalList activation_quant_offset,
    OptionalInt split_item, OptionalInt group_type, OptionalInt group_list_type,
    OptionalInt act_type, std::optional<c10::ScalarType> output_dtype) {
  Call call{x,
            weight,
            given(bias),
            given(scale),
            given(antiquant_scale),
            given(antiquant_offset),
            given(per_token_scale),
            split_item.value_or(0),
            std::nullopt};
  if (output_dtype) call.output_dtype = static_cast<std::int64_t>(*output_dtype);
  const Checks check = checks_for(call);
  check_reserved(offset, activation_input, activation_quant_scale, activation_quant_offset);
  TORCH_CHECK(call.per_token_scale.empty() && group_type.value_or(0) <= 0 &&
                  group_list_type.value_or(0) == 0 && act_type.value_or(0) == 0,
              kOp, ": per_token_scale, group_type 2, group_list_type and act_type need group_list ",
              "as a tensor, but got a list");
  if (group_list && !group_list->empty()) {
    call.list = group_list->vec();
    call.list_length = std::ssize(*call.list);
  }
  return checked_product(check, call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
      "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
      "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, Tensor? group_list=None, "
      "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
      "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
      "int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, "
      "int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, "
      "int? per_token_scale_dtype=None) -> Tensor[]",
      on_any_device(TORCH_FN(grouped_matmul)));
  m.def(
      "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
      "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
      "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, int[]? group_list=None, "
      "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
      "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
      "int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]",
      on_any_device(TORCH_FN(grouped_matmul_by_list)));
}

}  // namespace foothill::npu
