// Reads and checks the arguments of a grouped GEMM.

#include <c10/util/accumulate.h>

#include "torch/device/memory/format.h"
#include "torch/ops/matmul/grouped_gemm.h"

namespace foothill::npu {
namespace grouped_gemm_checks {
namespace {

using enum GroupListType;

constexpr std::int64_t kMaxGroups = 1024;

bool is_column_major(const Tensor& tensor) {
  return tensor.sym_stride(-2) == 1 && tensor.sym_stride(-1) != 1;
}

void check_counts(const Call& call, const GroupedGemm& gemm) {
  const auto& length = gemm.list_length;
  const c10::SymInt experts = gemm.experts();
  call.require(!gemm.stacked() || gemm.weight.size() == 1,
               "a weight of 3 dimensions must be the only one, but got ", gemm.weight.size());
  call.require(gemm.cuts_x() || experts == std::ssize(gemm.x), "unless group_list cuts a single ",
               "x, the num of x tensors must equal the num of weights, but got ", gemm.x.size(),
               " and ", experts);
  if (gemm.along_k && gemm.joins_outputs) {
    call.require(gemm.cuts_x() && gemm.weight.size() == 1 && !gemm.stacked(), "group_type 2 with ",
                 "split_item 2 or 3 needs one x, one weight of 2 dimensions and a group_list");
  } else if (length && (gemm.list_type != kIndexedSizes || !gemm.joins_outputs)) {
    call.require(*length == experts, "group_list must have an entry for each of the ", experts,
                 " weights, but has ", *length);
  }
  if (!length) return;
  call.require(*length > 0 && *length <= kMaxGroups, "group_list must have 1 to ", kMaxGroups,
               " groups, but got ", *length);
  call.require(gemm.joins_outputs || (gemm.x.size() == 1 && gemm.list_type == kEnds),
               "with split_item 0 or 1, a group_list needs a single x and group_list_type 0");
}

void check_nz_sizes(const Call& call, const Tensor& weight) {
  const std::int64_t inner = weight.scalar_type() == at::kChar ? 32 : 16;
  const bool transposed = weight.stride(-1) != 1;
  const std::int64_t k_step = transposed ? inner : 16, n_step = transposed ? 16 : inner;
  const c10::SymInt k = depth_of(weight), n = width_of(weight);
  call.require(k % k_step == 0 && n % n_step == 0, "an NZ weight needs K in multiples of ", k_step,
               " and N in multiples of ", n_step, ", but got K = ", k, " and N = ", n);
}

void check_int4_factors(const Call& call, const GroupedGemm& gemm) {
  const GroupedNames& names = gemm.names;
  for (std::size_t i = 0; i < gemm.weight.size(); ++i) {
    const Tensor &weight = gemm.weight[i], &scale = gemm.scale[i];
    const bool in_blocks = scale.dim() == weight.dim();
    const c10::SymInt k = depth_of(weight), blocks = in_blocks ? scale.sym_size(-2) : 1;
    call.require(blocks > 0 && k % (blocks * 2) == 0, names.scale, " must cut K = ", k,
                 " into groups of one even length, but got ", blocks, " groups");
    if (in_blocks || gemm.is_a8w4()) {
      call.check_not_empty(names.weight, weight);
      call.check_tensor(names.scale, scale, {at::kLong, at::kUInt64});
    }
    if (gemm.offset.empty() || gemm.offset[i].dim() != weight.dim()) continue;
    const c10::SymInt offsets = gemm.offset[i].sym_size(-2);
    call.require(offsets == 1 || offsets == blocks, "offset must have one group or the ", blocks,
                 " of ", names.scale, ", but got ", offsets);
  }
  if (!gemm.is_a8w4()) return require_none(call, {names.bias}, "for an int4 x");
  require_given(call, {names.bias}, "for an int8 x with an int4 weight");
}

/// The groups that the list describes, which must fit in `total`.
std::vector<ExpertGroup> listed_groups(const GroupedGemm& gemm, std::int64_t total) {
  const Call& call = gemm.call;
  const Integers& list = *gemm.list;
  const bool ends = gemm.list_type == kEnds, indexed = gemm.list_type == kIndexedSizes;
  std::vector<ExpertGroup> groups;
  for (std::int64_t i = 0, first = 0; i < std::ssize(list) / (indexed ? 2 : 1); ++i) {
    const std::int64_t value = list[indexed ? 2 * i + 1 : i], base = ends ? first : 0;
    call.require(value >= base, "group_list holds ", ends ? "cumulative ends" : "sizes",
                 ", so entry ", i, " must be at least ", base, ", but got ", value);
    const std::int64_t count = value - base;
    call.require(count <= total - first, "group_list must stay within the ", total,
                 gemm.along_k ? " columns" : " rows", " of x, but group ", i, " takes ", count,
                 " from ", first);
    const bool named = indexed && count > 0;
    const std::int64_t expert = named ? list[2 * i] : i;
    call.require(!named || (expert >= 0 && gemm.experts() > expert),
                 "group_list must name one of the ", gemm.experts(), " weights, but entry ", i,
                 " names ", expert);
    groups.push_back({expert, first, count});
    first += count;
  }
  return groups;
}

}  // namespace
}  // namespace grouped_gemm_checks

Packing packing_of(const Tensor& weight) {
  if (weight.scalar_type() != at::kInt) return Packing::kNone;
  return grouped_gemm_checks::is_column_major(weight) ? Packing::kSecondLastAxis
                                                      : Packing::kLastAxis;
}

c10::SymInt depth_of(const Tensor& weight) {
  return weight.sym_size(-2) * (packing_of(weight) == Packing::kSecondLastAxis ? 8 : 1);
}

c10::SymInt width_of(const Tensor& weight) {
  return weight.sym_size(-1) * (packing_of(weight) == Packing::kLastAxis ? 8 : 1);
}

void GroupedGemm::read_operands() {
  for (const auto& [operand, name] : {std::pair{&x, "x"},
                                      {&weight, names.weight},
                                      {&bias, names.bias},
                                      {&scale, names.scale},
                                      {&offset, "offset"},
                                      {&antiquant_scale, "antiquant_scale"},
                                      {&antiquant_offset, "antiquant_offset"},
                                      {&per_token_scale, names.per_token_scale}}) {
    if (!call.has(name)) continue;
    *operand = call[name].isList() ? call.tensors(name) : list_of(call.tensor(name));
  }
  call.require(!x.empty() && !weight.empty(),
               "Invalid inputs: neither x nor weight could be empty.");
}

void GroupedGemm::read_group_list(GroupListType usual, GroupListType last) {
  list_type =
      !call.given("group_list_type")
          ? usual
          : static_cast<GroupListType>(call.integer("group_list_type", 0, static_cast<int>(last)));
  const bool indexed = list_type == GroupListType::kIndexedSizes;
  const Tensor values = call.tensor("group_list", {at::kLong}, indexed ? 2 : 1);
  if (!values.defined()) return;
  list_length = values.sym_size(0);
  if (indexed) call.check_shape("group_list", values, {{*list_length, 2}});
  if (call.has_values()) list = integers_of(values);
}

void GroupedGemm::set_group_list(Integers values, GroupListType type) {
  list_type = type;
  list_length = std::ssize(values);
  list = std::move(values);
}

void GroupedGemm::check_operands() const {
  using namespace grouped_gemm_checks;
  const Tensor& first = weight[0];
  call.check_rank(names.weight, first, 2, 3);
  check_counts(call, *this);
  call.require<c10::NotImplementedError>(
      offset.empty() || is_a8w4(),
      "offset is not implemented, but for an int8 x with an int4 weight");
  for (const Tensor& each : weight) {
    call.check_tensor("each weight", each, {first.scalar_type()});
    call.check_rank("each weight", each, first.dim(), first.dim());
    check_last_dimension(call, names.weight, each, is_column_major(each));
    if (is_nz(format_of(each))) check_nz_sizes(call, each);
    call.require(!joins_outputs || width_of(each) == width_of(first),
                 "with split_item 2 or 3 the weights must have one N, but got ", width_of(first),
                 " and ", width_of(each));
  }
  for (const Tensor& each : x) {
    call.check_tensor("each x", each, {x[0].scalar_type()});
    call.check_rank("x", each, 2, joins_outputs || list_length ? 2 : 6);
    check_last_dimension(call, "x", each, is_column_major(each));
  }
  if (along_k && !joins_outputs) return;  // The group list gives these depths.
  for (std::size_t i = 0; i < std::max(x.size(), weight.size()); ++i) {
    const Tensor &left = x[x.size() == 1 ? 0 : i], &right = weight_of(i);
    call.require(left.sym_size(-1) * (left.scalar_type() == at::kInt ? 8 : 1) == depth_of(right),
                 "x and weight must have the same K, but got shapes ", left.sym_sizes(), " and ",
                 right.sym_sizes());
  }
}

void GroupedGemm::check_per_column(const char* name, const Tensors& factors, Dtypes dtypes,
                                   bool in_blocks) const {
  call.require(factors.empty() || factors.size() == weight.size(), name,
               " must have as many tensors as weight, ", weight.size(), ", but got ",
               factors.size());
  for (std::size_t i = 0; i < factors.size(); ++i) {
    call.check_tensor(name, factors[i], i == 0 ? dtypes : Dtypes{factors[0].scalar_type()});
    c10::SymDimVector shape;
    if (stacked()) shape.push_back(experts());
    if (in_blocks && factors[i].dim() == weight[i].dim()) shape.push_back(factors[i].sym_size(-2));
    shape.push_back(width_of(weight[i]));
    call.check_shape(name, factors[i], {shape});
  }
}

void GroupedGemm::check_integer_factors() const {
  call.require(!scale.empty(), names.scale, " is needed for a float output, but got None");
  const bool int4 = has_int4_weight();
  check_per_column(names.scale, scale,
                   {at::kFloat, at::kHalf, at::kBFloat16, at::kLong, at::kUInt64}, int4);
  check_per_column("offset", offset, {at::kFloat}, /*in_blocks=*/true);
  check_per_column(
      names.bias, bias,
      int4 ? Dtypes{at::kFloat} : Dtypes{at::kInt, at::kFloat, at::kHalf, at::kBFloat16});
  if (int4) grouped_gemm_checks::check_int4_factors(call, *this);
  for (const Tensor& each : weight) {
    call.require(depth_of(each) <= kMaxIntegerDepth, "K must be at most ", kMaxIntegerDepth,
                 ", but got ", depth_of(each));
  }
  if (per_token_scale.empty()) return;
  const char* name = names.per_token_scale;
  call.require(per_token_scale.size() == x.size(), name, " must have as many tensors as x, ",
               x.size(), ", but got ", per_token_scale.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    call.check_rank("x, beside a scale for each token,", x[i], 2, 2);
    const c10::SymInt m = x[i].sym_size(0);
    call.check_tensor(name, per_token_scale[i], {at::kFloat});
    call.check_shape(name, per_token_scale[i], is_a8w4() ? Shapes{{m}, {m, 1}} : Shapes{{m}});
  }
}

std::vector<ExpertGroup> GroupedGemm::groups() const {
  using grouped_gemm_checks::listed_groups;
  std::vector<ExpertGroup> found;
  if (cuts_x()) {
    found = listed_groups(*this, x[0].sym_size(along_k ? 1 : 0).guard_int(__FILE__, __LINE__));
    for (std::size_t i = 0; along_k && !joins_outputs && i < found.size(); ++i) {
      call.require(weight_of(i).size(-2) == found[i].count, "weight ", i, " must have the ",
                   found[i].count, " rows that group_list gives it, but got ",
                   weight_of(i).sizes());
    }
    return found;
  }
  std::int64_t first = 0;
  for (const Tensor& each : x) {
    const std::int64_t rows = c10::multiply_integers(each.sizes().slice(0, each.dim() - 1));
    found.push_back({std::ssize(found), first, rows});
    first += rows;
  }
  if (list && listed_groups(*this, first) != found) {
    call.fail("beside several x, group_list must give the number of rows of each, but got ",
              c10::IntArrayRef(*list));
  }
  return found;
}

}  // namespace foothill::npu
