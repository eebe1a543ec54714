// Computes a GroupedProduct.

#include <algorithm>
#include <numeric>

#include "kernels/gemm/scaled_weights.h"
#include "kernels/quantize/groupwise_matmul.h"
#include "kernels/rowwise/activation.h"
#include "kernels/table.h"
#include "support/memory.h"
#include "support/parallel.h"
#include "support/quant_param.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/matmul/grouped_gemm.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu {
namespace grouped_multiply {
namespace {

Tensors new_outputs(const Call& check, const GroupedProduct& product, c10::ScalarType dtype) {
  const Tensor& x = product.x[0];
  Tensors outputs;
  const auto add = [&](c10::SymDimVector shape) {
    shape.push_back(width_of(product.weight_of(outputs.size())));
    outputs.push_back(new_output(shape, dtype, x));
  };
  if (product.along_k && product.joins_outputs) {
    add({*product.list_length, x.sym_size(0)});
  } else if (product.along_k) {
    while (product.experts() > std::ssize(outputs)) add({x.sym_size(0)});
  } else if (product.joins_outputs) {
    c10::SymInt rows = 0;
    for (const Tensor& part : product.x) rows += part.sym_size(0);
    add({rows});
  } else if (product.cuts_x()) {
    check.require(product.list.has_value(),
                  "with split_item 0 or 1 the shapes depend on the values of ",
                  "group_list, so tracing needs it as a list of ints");
    for (const ExpertGroup& group : groups_of(check, product)) {
      add({group.count});
    }
  } else {
    for (const Tensor& part : product.x)
      add({part.sym_sizes().begin(), part.sym_sizes().end() - 1});
  }
  return outputs;
}

/// Multiplies checked groups.
class Multiplier {
 public:
  Multiplier(const GroupedProduct& product, const Tensors& outputs, const Context& context)
      : product_(product) {
    for (const Tensor& x : product.x) {
      const Tensor rows = x.dim() == 2 ? x : x.flatten(0, -2);
      left_.emplace_back(product.is_a8w4() ? rows.contiguous() : rows,
                         x.scalar_type() == at::kInt ? Packing::kLastAxis : Packing::kNone);
    }
    for (const Tensor& out : outputs) out_.push_back(mutable_rows_of(out, out.size(-1)));
    for (const Tensor& weight : product.weight) {
      const Tensor& out = outputs[std::min(right_.size(), outputs.size() - 1)];
      right_.emplace_back(weight, packing_of(weight));
      const bool packs = !product.along_k && product.antiquant_scale.empty() && out.numel() > 0;
      packed_.push_back(packs ? packed_weights(right_.back(), out, context) : nullptr);
    }
  }

  double cycles(const ExpertGroup& group) const {
    if (!product_.along_k && group.count == 0) return 0;
    const MutableMatrix out = target(group);
    if (out.rows == 0 || out.columns == 0) return 0;
    return 500 + static_cast<double>(left(group).columns * out.columns) *
                     static_cast<double>(out.rows + 8) / 64;
  }

  void run(const ExpertGroup& group, const Context& context) const {
    const MutableMatrix out = target(group);
    if (!product_.activation) return multiply(group, out, context);
    const Scratch memory(bytes(DType::kFloat32, out.rows * out.columns));
    multiply(group, {memory.data(), DType::kFloat32, out.rows, out.columns}, context);
    activate(*product_.activation, {memory.data(), DType::kFloat32, out.rows, out.columns},
             memory.data(), context);
    kernel_table(context.isa)
        .convert(memory.data(), DType::kFloat32, out.data, out.dtype, out.rows * out.columns);
  }

 private:
  std::int64_t tensor_index(const ExpertGroup& group) const {
    return product_.weight.size() == 1 ? 0 : group.expert;
  }

  Matrix left(const ExpertGroup& group) const {
    const Matrix x = left_[product_.cuts_x() ? 0 : group.expert].at({}, 0);
    if (!product_.cuts_x()) return x;
    return product_.along_k ? x.block(0, group.first, x.rows, group.count)
                            : x.block(group.first, 0, group.count, x.columns);
  }

  Matrix right(const ExpertGroup& group) const {
    const MatrixStack& stack = right_[tensor_index(group)];
    const Matrix weight = stack.at(batch_of(stack.tensor()), group.expert);
    if (!product_.along_k || !product_.joins_outputs) return weight;
    return weight.block(group.first, 0, group.count, weight.columns);
  }

  MutableMatrix target(const ExpertGroup& group) const {
    if (!product_.joins_outputs) return out_[group.expert];
    if (out_[0].rows == 0) return out_[0];
    const std::int64_t m = product_.x[0].size(0);
    return product_.along_k ? out_[0].block(group.expert * m, 0, m, out_[0].columns)
                            : out_[0].block(group.first, 0, group.count, out_[0].columns);
  }

  bool has_blocks(const Tensor& factor) const { return factor.dim() == product_.weight[0].dim(); }

  /// The group's own part of a bias or scale, a row for each block of K. None for an empty list.
  Matrix factors(const Tensors& list, const ExpertGroup& group) const {
    if (list.empty()) return {};
    const Tensor& tensor = list[tensor_index(group)];
    const Vector row =
        advanced(vector_of(tensor), product_.stacked() ? group.expert * tensor.stride(0) : 0);
    const bool blocks = has_blocks(tensor);
    return {row.data,
            row.dtype,
            blocks ? tensor.size(-2) : 1,
            tensor.size(-1),
            blocks ? tensor.stride(-2) : 0,
            row.stride};
  }

  Vector per_column(const Tensors& list, const ExpertGroup& group) const {
    const Matrix row = factors(list, group);
    return {row.data, row.dtype, row.column_stride};
  }

  /// One field of the 64-bit words that are a group's scales, a block of K after another.
  std::vector<float> unpacked(const ExpertGroup& group, float (*field)(std::int64_t)) const {
    const Tensor& scale = product_.scale[tensor_index(group)];
    const auto* words = static_cast<const std::int64_t*>(scale.const_data_ptr()) +
                        (product_.stacked() ? group.expert * scale.stride(0) : 0);
    const std::int64_t blocks = has_blocks(scale) ? scale.size(-2) : 1;
    const std::int64_t n = scale.size(-1);
    const std::int64_t step = scale.stride(-1);
    std::vector<float> values(blocks * n);
    for (std::int64_t block = 0; block < blocks; ++block) {
      const std::int64_t* row = block == 0 ? words : words + block * scale.stride(-2);
      for (std::int64_t i = 0; i < n; ++i) values[block * n + i] = field(row[i * step]);
    }
    return values;
  }

  Vector row_scales(const ExpertGroup& group) const {
    if (product_.per_token_scale.empty()) return {};
    const Tensor& scales = product_.per_token_scale[product_.cuts_x() ? 0 : group.expert];
    return advanced({scales.const_data_ptr(), DType::kFloat32, scales.stride(0)},
                    product_.cuts_x() ? group.first * scales.stride(0) : 0);
  }

  /// For each element of the output, its bias plus each block's offset times its sum of x.
  std::vector<float> offset_terms(const ExpertGroup& group) const {
    const Matrix x = left(group);
    const Matrix bias = factors(product_.bias, group);
    const Matrix offset = factors(product_.offset, group);
    const std::int64_t depth = x.columns / offset.rows;
    const auto element = [](const Matrix& floats, std::int64_t row, std::int64_t column) {
      return static_cast<const float*>(
          floats.data)[row * floats.row_stride + column * floats.column_stride];
    };
    std::vector<float> terms(x.rows * bias.columns);
    for (std::int64_t row = 0; row < x.rows; ++row) {
      float* out = &terms[row * bias.columns];
      for (std::int64_t i = 0; i < bias.columns; ++i) out[i] = element(bias, 0, i);
      for (std::int64_t block = 0; block < offset.rows; ++block) {
        const auto* values = reinterpret_cast<const std::int8_t*>(x.at(row, block * depth));
        const auto sum = static_cast<float>(std::accumulate(values, values + depth, 0));
        for (std::int64_t i = 0; i < bias.columns; ++i) out[i] += sum * element(offset, block, i);
      }
    }
    return terms;
  }

  /// For int4 weights with an int8 x, or with a scale for each block of K.
  void multiply_blocks(const ExpertGroup& group, const MutableMatrix& out,
                       const Context& context) const {
    const Matrix x = left(group);
    const std::vector<float> scales = unpacked(group, quant_param_scale);
    const std::int64_t depth = x.columns / (std::ssize(scales) / out.columns);
    const Vector per_token = row_scales(group);
    GroupScaling scaling{
        .depth = depth,
        .right_scale = {scales.data(), out.columns, 1, {depth, 1}},
        .row_scale = {static_cast<const float*>(per_token.data), per_token.stride}};
    std::vector<float> terms;
    if (product_.is_a8w4()) {
      // The chip splits each int8 into two int4, and leaves the bias of the low one to `bias`.
      scaling.left_zero = 8;
      const Vector bias = per_column(product_.bias, group);
      if (!product_.offset.empty()) terms = offset_terms(group);
      scaling.offset = terms.empty() ? Grid{static_cast<const float*>(bias.data), 0, bias.stride}
                                     : Grid{terms.data(), out.columns, 1};
    }
    groupwise_matmul(x, right(group), scaling, out, context);
  }

  void multiply(const ExpertGroup& group, const MutableMatrix& out, const Context& context) const {
    const bool scaled = !product_.scale.empty();
    if (product_.is_a8w4() || (scaled && has_blocks(product_.scale[tensor_index(group)]))) {
      return multiply_blocks(group, out, context);
    }
    Epilogue epilogue{.row_scale = row_scales(group)};
    const Vector bias = per_column(product_.bias, group);
    (bias.dtype == DType::kInt32 ? epilogue.integer_bias : epilogue.bias) = bias;
    std::vector<float> scales_in_words, offsets_in_words;
    if (scaled && product_.scale[0].element_size() == sizeof(std::int64_t)) {
      scales_in_words = unpacked(group, quant_param_scale);
      epilogue.column_scale = {scales_in_words.data()};
      if (out.dtype == DType::kInt8) {
        offsets_in_words = unpacked(group, quant_param_offset);
        epilogue.bias = {offsets_in_words.data()};
      }
    } else if (out.dtype != DType::kInt32) {
      epilogue.column_scale = per_column(product_.scale, group);
    }

    if (const Matrix scales = factors(product_.antiquant_scale, group); scales.data != nullptr) {
      const Matrix values = right(group);
      matmul_scaled(
          left(group),
          {values, scales, factors(product_.antiquant_offset, group), values.rows / scales.rows},
          out, epilogue, context);
    } else if (const auto& packed = packed_[tensor_index(group)]) {
      matmul(left(group), (*packed)[product_.stacked() ? group.expert : 0], out, epilogue, context);
    } else {
      matmul(left(group), right(group), out, epilogue, context);
    }
  }

  const GroupedProduct& product_;
  std::vector<MatrixStack> left_;
  std::vector<MatrixStack> right_;
  std::vector<std::shared_ptr<const PackedStack>> packed_;
  std::vector<MutableMatrix> out_;
};

void fill_outputs(const GroupedProduct& product, const std::vector<ExpertGroup>& groups,
                  const Tensors& outputs) {
  const Context context = kernel_context();
  const Multiplier multiplier(product, outputs, context);
  const std::int64_t end = groups.back().first + groups.back().count;
  if (!product.along_k && product.joins_outputs && end < outputs[0].size(0)) {
    mark_unwritten(outputs[0].slice(0, end));
  }

  // Routing is uneven. A group that would hold up its thread gets them all, and the rest share.
  double total = 0;
  for (const ExpertGroup& group : groups) total += multiplier.cycles(group);
  std::vector<ExpertGroup> small;
  double small_total = 0;
  for (const ExpertGroup& group : groups) {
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

/// Multiplies groups of small floats, each by a call of the operator for one such product.
class SmallFloatMultiplier {
 public:
  SmallFloatMultiplier(const Call& check, const GroupedProduct& product,
                       const SmallFloatTypes& types, c10::ScalarType dtype)
      : op_(check.op()), product_(product), types_(types), dtype_(dtype) {
    check.require<c10::NotImplementedError>(
        product.cuts_x() && product.joins_outputs && !product.along_k && !product.activation &&
            product.offset.empty(),
        "small floats are implemented only for one x whose rows group_list cuts, ",
        "with one output, no act_type and no offset");
    check.check_rank("x", product.x[0], 2, 2);
    check.check_rank(product.names.weight, product.weight[0], 2, 3);
    TORCH_CHECK(product.experts() > 0 && (product.form == ListForm::kIndexedSizes ||
                                          *product.list_length == product.experts()),
                check.op(), ": group_list must have an entry for each of the ", product.experts(),
                " weights, but has ", *product.list_length);
    for (const Tensors* list : {&product.weight, &product.bias, &product.scale,
                                &product.antiquant_scale, &product.antiquant_offset}) {
      const bool fits = product.stacked() ? list->size() == 1 && list->front().dim() > 0 &&
                                                list->front().sym_size(0) == product.experts()
                                          : list->size() == product.weight.size();
      TORCH_CHECK(list->empty() || fits, check.op(), ": weights, biases and scales must each ",
                  "have an entry for each of the ", product.experts(), " experts");
    }
    check.require(product.scale.empty() != product.antiquant_scale.empty() &&
                      product.per_token_scale.size() <= 1,
                  "small floats need either ", product.names.scale,
                  " or antiquant_scale, and at most one ", product.names.per_token_scale);
    check.require(has_wide_x() ? product.scale.empty() && product.per_token_scale.empty() &&
                                     dtype == product.x[0].scalar_type()
                               : product.antiquant_offset.empty(),
                  "a 16-bit x gives its own dtype and takes only antiquant scales and ",
                  "offsets, and no other x takes antiquant_offset");
  }

  Tensor rows(std::int64_t expert, const c10::SymInt& first, const c10::SymInt& count) const {
    const Tensor x = product_.x[0].narrow_symint(0, first, count);
    const Tensor weight = part(product_.weight, expert);
    const Tensor bias = part(product_.bias, expert);
    Tensor scale = part(product_.scale.empty() ? product_.antiquant_scale : product_.scale, expert);
    if (has_wide_x()) {
      const c10::SymInt blocks = scale.dim() == 2 ? scale.sym_size(0).max(1) : 1;
      const c10::SymInt block = blocks == 1 ? 0 : x.sym_size(1) / blocks;
      return invoke("npu_weight_quant_batchmatmul",
                    {x, weight, scale, part(product_.antiquant_offset, expert)},
                    {{"bias", bias},
                     {"antiquant_group_size", block.guard_int(__FILE__, __LINE__)},
                     {"weight_dtype", types_.weight}})[0]
          .toTensor();
    }
    Tensor row_scale = row_scales(expert, first, count);
    c10::IValue scale_type = types_.scale;
    if (!product_.antiquant_scale.empty() && !types_.per_token_scale.isNone()) {
      // Float8 by float4 names its MX scales so, and may give them without their pairs.
      scale_type = types_.per_token_scale;
      if (scale.dim() == 2) scale = scale.unflatten(0, {-1, 2}).mT();
      if (row_scale.defined() && row_scale.dim() == 2) row_scale = row_scale.unflatten(1, {-1, 2});
    }
    return invoke("npu_quant_matmul", {x, weight, scale.dim() == 0 ? scale.view(1) : scale},
                  {{"pertoken_scale", row_scale},
                   {"bias", bias.defined() ? bias.to(at::kFloat) : bias},
                   {"output_dtype", static_cast<std::int64_t>(dtype_)},
                   {"x1_dtype", types_.x},
                   {"x2_dtype", types_.weight},
                   {"pertoken_scale_dtype", types_.per_token_scale},
                   {"scale_dtype", scale_type}})[0]
        .toTensor();
  }

 private:
  bool has_wide_x() const { return product_.x[0].element_size() == 2; }

  Tensor part(const Tensors& list, std::int64_t expert) const {
    if (list.empty()) return {};
    return product_.stacked() ? list[0].select(0, expert) : list[expert];
  }

  /// The scales of x belong to its rows, or else one to each group.
  Tensor row_scales(std::int64_t expert, const c10::SymInt& first, const c10::SymInt& count) const {
    if (product_.per_token_scale.empty()) return {};
    const Tensor& scales = product_.per_token_scale[0];
    if (scales.dim() > 0 && scales.sym_size(0) == product_.x[0].sym_size(0)) {
      return scales.narrow_symint(0, first, count);
    }
    TORCH_CHECK(scales.dim() > 0 && scales.sym_size(0) == product_.experts() &&
                    scales.sym_numel() == product_.experts(),
                op_, ": ", product_.names.per_token_scale, " must have an entry for each row of x ",
                "or for each group, but got shape ", scales.sym_sizes());
    return scales.flatten().narrow(0, expert, 1);
  }

  const char* op_;
  const GroupedProduct& product_;
  const SmallFloatTypes& types_;
  c10::ScalarType dtype_;
};

}  // namespace
}  // namespace grouped_multiply

Tensors multiply_groups(const Call& call, const GroupedProduct& product, c10::ScalarType dtype) {
  Tensors outputs = grouped_multiply::new_outputs(call, product, dtype);
  if (call.has_values()) {
    grouped_multiply::fill_outputs(product, groups_of(call, product), outputs);
  }
  return outputs;
}

bool has_small_floats(const GroupedProduct& product) {
  const auto is_small = [](const at::Tensor& tensor) {
    return tensor.element_size() == 1 &&
           (tensor.is_floating_point() || tensor.dtype() == at::kByte);
  };
  return is_small(product.x[0]) || is_small(product.weight[0]);
}

at::Tensor multiply_small_float_groups(const Call& call, const GroupedProduct& product,
                                       const SmallFloatTypes& types, c10::ScalarType dtype) {
  const grouped_multiply::SmallFloatMultiplier multiplier(call, product, types, dtype);
  const at::Tensor& x = product.x[0];
  call.check_not_empty("x", x);
  std::vector<ExpertGroup> groups;
  if (call.has_values()) groups = groups_of(call, product);
  at::Tensor out;
  for (const ExpertGroup& group : groups) {
    if (group.count == 0) continue;
    const at::Tensor rows = multiplier.rows(group.expert, group.first, group.count);
    if (!out.defined()) out = mark_unwritten(call.empty({x.size(0), rows.size(1)}, dtype));
    const at::Tensor target = out.narrow(0, group.first, group.count);
    call.check_shape("each group's product", rows, {target.sym_sizes()});
    target.copy_(rows);
  }
  // Where no group is known to have rows, one row checks the arguments and gives the width.
  if (out.defined()) return out;
  return mark_unwritten(call.empty({x.sym_size(0), multiplier.rows(0, 0, 1).sym_size(1)}, dtype));
}

}  // namespace foothill::npu
