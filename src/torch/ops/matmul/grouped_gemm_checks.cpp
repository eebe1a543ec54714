#include "torch/ops/matmul/grouped_gemm.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "torch/device/memory/format.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {
namespace grouped_product {
namespace {

constexpr std::int64_t kMostGroups = 1024;

void check_counts(const Call& check, const GroupedProduct& product) {
  const auto inputs = static_cast<std::int64_t>(product.x.size());
  check.require(!product.stacked() || product.weight.size() == 1,
                "a weight of 3 dimensions must be the only one, but got ", product.weight.size());
  TORCH_CHECK(product.cuts_x() || product.experts() == inputs, check.op(),
              ": unless group_list cuts a single ",
              "x, the num of x tensors must equal the num of weights, but got ", inputs, " and ",
              product.experts());
  if (product.along_k && product.joins_outputs) {
    check.require(
        product.cuts_x() && product.weight.size() == 1 && !product.stacked(), "group_type 2 ",
        "with split_item 2 or 3 needs one x, one weight of 2 dimensions and a group_list");
  } else if (product.list_length &&
             (product.form != ListForm::kIndexedSizes || !product.joins_outputs)) {
    TORCH_CHECK(*product.list_length == product.experts(), check.op(),
                ": group_list must have an entry for ", "each of the ", product.experts(),
                " weights, but has ", *product.list_length);
  }
  if (!product.list_length) return;
  TORCH_CHECK(*product.list_length > 0 && *product.list_length <= kMostGroups, check.op(),
              ": group_list must have 1 to ", kMostGroups, " groups, but got ",
              *product.list_length);
  check.require(product.joins_outputs || (inputs == 1 && product.form == ListForm::kEnds),
                "with split_item 0 or 1, a group_list needs a single x and group_list_type 0");
}

void check_inner_size(const Call& check, const char* argument, const Tensor& tensor) {
  const bool transposed = tensor.sym_stride(-2) == 1 && tensor.sym_stride(-1) != 1;
  check.require(tensor.sym_size(transposed ? -2 : -1) <= kMaxLastDimension,
                "the innermost dimension of ", argument, " must be at most ", kMaxLastDimension,
                ", but got shape ", tensor.sym_sizes());
}

void check_weight_format(const Call& check, const Tensor& weight) {
  if (!is_nz(format_of(weight))) return;
  const std::int64_t inner = weight.scalar_type() == at::kChar ? 32 : 16;
  const bool transposed = weight.stride(-1) != 1;
  const std::int64_t k_step = transposed ? inner : 16;
  const std::int64_t n_step = transposed ? 16 : inner;
  TORCH_CHECK(depth_of(weight) % k_step == 0 && width_of(weight) % n_step == 0, check.op(),
              ": an NZ weight needs K in multiples of ", k_step, " and N in multiples of ", n_step,
              ", but got K = ", depth_of(weight), " and N = ", width_of(weight));
}

/// The groups that the list describes, which must fit in `total`.
std::vector<ExpertGroup> listed_groups(const Call& check, const GroupedProduct& product,
                                       std::int64_t total) {
  const std::vector<std::int64_t>& list = *product.list;
  const std::size_t step = product.form == ListForm::kIndexedSizes ? 2 : 1;
  std::vector<ExpertGroup> groups;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < list.size() / step; ++i) {
    const std::int64_t value = list[i * step + step - 1];
    const std::int64_t base = product.form == ListForm::kEnds ? first : 0;
    check.require(value >= base, "group_list holds ",
                  product.form == ListForm::kEnds ? "cumulative ends" : "sizes", ", so entry ", i,
                  " must be at least ", base, ", but got ", value);
    const std::int64_t count = value - base;
    check.require(count <= total - first, "group_list must stay within the ", total,
                  product.along_k ? " columns" : " rows", " of x, but group ", i, " takes ", count,
                  " from ", first);
    const std::int64_t expert = step == 2 && count > 0 ? list[2 * i] : static_cast<std::int64_t>(i);
    TORCH_CHECK(step == 1 || count == 0 || (expert >= 0 && product.experts() > expert), check.op(),
                ": group_list must name one of the ", product.experts(), " weights, but entry ", i,
                " names ", expert);
    groups.push_back({expert, first, count});
    first += count;
  }
  return groups;
}

void check_int4_factors(const Call& check, const GroupedProduct& product) {
  const ProductNames& names = product.names;
  for (std::size_t i = 0; i < product.weight.size(); ++i) {
    const Tensor& scale = product.scale[i];
    const bool in_blocks = scale.dim() == product.weight[i].dim();
    const c10::SymInt k = depth_of(product.weight[i]);
    const c10::SymInt blocks = in_blocks ? scale.sym_size(-2) : 1;
    check.require(blocks > 0 && k % (blocks * 2) == 0, names.scale, " must cut K = ", k,
                  " into groups of one even length, but got ", blocks, " groups");
    if (in_blocks || product.is_a8w4()) {
      check.check_not_empty(names.weight, product.weight[i]);
      check.check_tensor(names.scale, scale, {at::kLong, at::kUInt64});
    }
    if (product.offset.empty()) continue;
    const Tensor& offset = product.offset[i];
    check.require(offset.dim() != product.weight[i].dim() || offset.sym_size(-2) == 1 ||
                      offset.sym_size(-2) == blocks,
                  "offset must have one group or those of ", names.scale, ", but got shapes ",
                  offset.sym_sizes(), " and ", scale.sym_sizes());
  }
  TORCH_CHECK(product.bias.empty() != product.is_a8w4(), check.op(), ": ", names.bias,
              product.is_a8w4() ? " is needed for an int8 x with an int4 weight, but got None"
                                : " must be None for an int4 x");
}

}  // namespace
}  // namespace grouped_product

void GroupedProduct::read_group_list(const Call& call, ListForm list_form) {
  const bool pairs = list_form == ListForm::kIndexedSizes;
  const at::Tensor values = call.tensor("group_list", {at::kLong}, pairs ? 2 : 1);
  if (pairs) call.shaped("group_list", {}, {{values.sym_size(0), 2}});
  form = list_form;
  list_length = values.sym_size(0);
  if (call.has_values()) list = integers_of(values);
}

void GroupedProduct::set_group_list(Integers values, ListForm list_form) {
  form = list_form;
  list_length = std::ssize(values);
  list = std::move(values);
}

Packing packing_of(const at::Tensor& weight) {
  if (weight.scalar_type() != at::kInt) return Packing::kNone;
  const bool transposed = weight.sym_stride(-2) == 1 && weight.sym_stride(-1) != 1;
  return transposed ? Packing::kSecondLastAxis : Packing::kLastAxis;
}

c10::SymInt depth_of(const at::Tensor& weight) {
  return weight.sym_size(-2) * (packing_of(weight) == Packing::kSecondLastAxis ? 8 : 1);
}

c10::SymInt width_of(const at::Tensor& weight) {
  return weight.sym_size(-1) * (packing_of(weight) == Packing::kLastAxis ? 8 : 1);
}

void check_grouped_operands(const Call& check, const GroupedProduct& product) {
  const at::Tensor& first = product.weight[0];
  check.check_rank(product.names.weight, first, 2, 3);
  grouped_product::check_counts(check, product);
  for (const at::Tensor& weight : product.weight) {
    check.check_tensor("each weight", weight, {first.scalar_type()});
    check.check_rank("each weight", weight, first.dim(), first.dim());
    grouped_product::check_inner_size(check, product.names.weight, weight);
    grouped_product::check_weight_format(check, weight);
    TORCH_CHECK(!product.joins_outputs || width_of(weight) == width_of(first), check.op(),
                ": with split_item 2 or 3 the weights must have one N, but got ", width_of(first),
                " and ", width_of(weight));
  }
  for (const at::Tensor& x : product.x) {
    check.check_tensor("each x", x, {product.x[0].scalar_type()});
    check.check_rank("x", x, 2, product.joins_outputs || product.list_length ? 2 : 6);
    grouped_product::check_inner_size(check, "x", x);
  }
  if (product.along_k && !product.joins_outputs) return;  // The group list gives these depths.
  for (std::size_t i = 0; i < std::max(product.x.size(), product.weight.size()); ++i) {
    const at::Tensor& x = product.x[product.x.size() == 1 ? 0 : i];
    TORCH_CHECK(
        x.sym_size(-1) * (x.scalar_type() == at::kInt ? 8 : 1) == depth_of(product.weight_of(i)),
        check.op(), ": x and weight must have the same K, but got shapes ", x.sym_sizes(), " and ",
        product.weight_of(i).sym_sizes());
  }
}

void check_per_column(const Call& check, const GroupedProduct& product, const char* argument,
                      const Tensors& list, Dtypes dtypes, bool in_blocks) {
  check.require(list.empty() || list.size() == product.weight.size(), argument,
                " must have as many tensors as weight, ", product.weight.size(), ", but got ",
                list.size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    check.check_tensor(argument, list[i], dtypes);
    check.check_tensor(argument, list[i], {list[0].scalar_type()});
    c10::SymDimVector shape;
    if (product.stacked()) shape.push_back(product.experts());
    if (in_blocks && list[i].dim() == product.weight[i].dim())
      shape.push_back(list[i].sym_size(-2));
    shape.push_back(width_of(product.weight[i]));
    check.check_shape(argument, list[i], {shape});
  }
}

void check_integer_factors(const Call& check, const GroupedProduct& product) {
  const ProductNames& names = product.names;
  const bool int4 = product.weight[0].scalar_type() == at::kInt;
  check.require(!product.scale.empty(), "a float output from integers needs ", names.scale,
                ", but got None");
  check.require<c10::NotImplementedError>(
      product.offset.empty() || product.is_a8w4(),
      "offset is not implemented, but for an int8 x with an int4 weight");
  check_per_column(check, product, names.scale, product.scale,
                   {at::kFloat, at::kHalf, at::kBFloat16, at::kLong, at::kUInt64}, int4);
  check_per_column(check, product, "offset", product.offset, {at::kFloat}, /*in_blocks=*/true);
  if (int4) {
    check_per_column(check, product, names.bias, product.bias, {at::kFloat});
    grouped_product::check_int4_factors(check, product);
  } else {
    check_per_column(check, product, names.bias, product.bias,
                     {at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
  }
  for (const at::Tensor& weight : product.weight) {
    TORCH_CHECK(depth_of(weight) <= kMaxIntegerDepth, check.op(), ": K must be at most ",
                kMaxIntegerDepth, ", but got ", depth_of(weight));
  }
  const Tensors& row_scales = product.per_token_scale;
  check.require(row_scales.empty() || row_scales.size() == product.x.size(), names.per_token_scale,
                " must have as many tensors as x, ", product.x.size(), ", but got ",
                row_scales.size());
  for (std::size_t i = 0; i < row_scales.size(); ++i) {
    check.check_rank("x, beside a scale for each token,", product.x[i], 2, 2);
    const c10::SymInt m = product.x[i].sym_size(0);
    check.check_tensor(names.per_token_scale, row_scales[i], {at::kFloat});
    if (product.is_a8w4()) {
      check.check_shape(names.per_token_scale, row_scales[i], {{m}, {m, 1}});
    } else {
      check.check_shape(names.per_token_scale, row_scales[i], {{m}});
    }
  }
}

std::vector<ExpertGroup> groups_of(const Call& check, const GroupedProduct& product) {
  if (product.cuts_x()) {
    std::vector<ExpertGroup> groups = grouped_product::listed_groups(
        check, product,
        product.x[0].sym_size(product.along_k ? 1 : 0).guard_int(__FILE__, __LINE__));
    for (std::size_t i = 0; product.along_k && !product.joins_outputs && i < groups.size(); ++i) {
      TORCH_CHECK(product.weight_of(i).size(-2) == groups[i].count, check.op(), ": weight ", i,
                  " must have ", "the ", groups[i].count, " rows of its group, but got ",
                  product.weight_of(i).sizes());
    }
    return groups;
  }
  std::vector<ExpertGroup> groups;
  std::int64_t first = 0;
  for (const at::Tensor& x : product.x) {
    const c10::IntArrayRef rows = x.sizes().slice(0, x.dim() - 1);
    groups.push_back({std::ssize(groups), first, c10::multiply_integers(rows)});
    first += groups.back().count;
  }
  if (product.list) {
    const auto same = [](const ExpertGroup& a, const ExpertGroup& b) {
      return a.expert == b.expert && a.count == b.count;
    };
    TORCH_CHECK(
        std::ranges::equal(grouped_product::listed_groups(check, product, first), groups, same),
        check.op(), ": beside several x, group_list must give the number of rows of each, but got ",
        c10::IntArrayRef(*product.list));
  }
  return groups;
}

}  // namespace foothill::npu
