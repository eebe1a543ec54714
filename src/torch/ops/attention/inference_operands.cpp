#include "torch/ops/attention/inference_operands.h"

#include <algorithm>

#include "torch/ops/attention/problem.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::attention::inference {
namespace {

constexpr std::int64_t kMostHeads = 256;
constexpr std::int64_t kMostGroup = 64;
constexpr std::int64_t kMostWidth = 512;
constexpr std::int64_t kMostPageSize = 1024;

/// Checks a tensor that has a row of `width` elements for each row of the value.
void check_like_value(const Operands& in, const Argument& cache, c10::ScalarType dtype,
                      std::int64_t width) {
  const at::Tensor& tensor = cache.tensor();
  in.check.check_needed(cache.name, tensor);
  in.check.check_tensor(cache.name, tensor, {dtype});
  const Extents extents = extents_of(in.check, cache.name, tensor,
                                     in.cache_layout(cache.name, tensor), in.values.heads);
  in.check.require(extents.batch == in.values.batch && extents.tokens == in.values.tokens &&
                       extents.width == width,
                   cache.name, " must have a row of ", width, " elements for each ",
                   "row of value, but got shapes ", tensor.sym_sizes(), " and ",
                   in.value.sym_sizes());
}

void check_cache(const Operands& in, const Arguments& arguments) {
  const char* op = in.check.op();
  const std::int64_t width = in.queries.width;
  TORCH_CHECK(in.values.width >= 1 && in.values.width <= width && width <= kMostWidth, op,
              ": a head of query must be at most ", kMostWidth, " wide, and one of value 1 to as ",
              "wide as that, but got ", width, " and ", in.values.width);
  check_like_value(in, arguments["key"], in.value.scalar_type(), width);
  TORCH_CHECK(in.value.scalar_type() != at::kInt || (width % 64 == 0 && in.values.width % 64 == 0),
              op, ": the heads of an int4 cache must be a multiple of 64 wide, but got ", width,
              " and ", in.values.width);
  if (!in.paged) {
    TORCH_CHECK(in.values.batch == in.queries.batch, op, ": query and value must have one batch ",
                "size, but got shapes ", in.query.sym_sizes(), " and ", in.value.sym_sizes());
    return;
  }
  in.check.check_tensor("block_table", arguments["block_table"].tensor(), {at::kInt});
  in.check.check_rank("block_table", arguments["block_table"].tensor(), 2, 2);
  const std::int64_t size = arguments["block_size"].integer();
  const std::int64_t step = in.value.scalar_type() == at::kChar ? 32 : 16;
  TORCH_CHECK(size > 0 && size <= kMostPageSize && size % step == 0, op, ": with a block_table, ",
              "block_size must be a multiple of ", step, " up to ", kMostPageSize, ", but got ",
              size);
  TORCH_CHECK(in.values.tokens == size, op,
              ": the blocks of key and value must hold block_size = ", size,
              " tokens, but value has shape ", in.value.sym_sizes());
  for (const char* name : {"query_padding_size", "kv_padding_size", "key_shared_prefix"}) {
    TORCH_CHECK(!arguments[name], op, ": ", name, " cannot be used with a block_table");
  }
}

void check_rope(const Operands& in, const Arguments& arguments) {
  const char* op = in.check.op();
  const Argument rope = arguments["query_rope"];
  check_both_or_neither(in.check, rope, arguments["key_rope"]);
  if (!rope) {
    TORCH_CHECK(in.queries.heads / in.values.heads <= kMostGroup, op, ": at most ", kMostGroup,
                " query heads can share a key head, but got ", in.queries.heads / in.values.heads);
    return;
  }
  TORCH_CHECK(in.queries.width == 128 || in.queries.width == 512, op,
              ": beside query_rope, a head ", "of query must be 128 or 512 wide, but got ",
              in.queries.width);
  in.check.check_tensor(rope.name, rope.tensor(), {in.query.scalar_type()});
  in.check.check_shape(
      rope.name, rope.tensor(),
      {sizes_of({in.queries.batch, in.queries.heads, in.queries.tokens, kRopeWidth}, in.layout)});
  check_like_value(in, arguments["key_rope"], in.query.scalar_type(), kRopeWidth);
}

}  // namespace

Operands::Operands(const Arguments& arguments, std::size_t layouts)
    : query(arguments["query"].tensor()),
      value(arguments.required("value")),
      check(arguments.op(), "query", query),
      out_scale(arguments.any_of({"quant_scale2", "quant_scale_out"})),
      paged(arguments["block_table"]),
      wants_lse(arguments.any_of({"softmax_lse_flag", "return_softmax_lse"}).flag()) {
  const char* op = check.op();
  arguments.refuse({"padding_mask",
                    "deq_scale1",
                    "dequant_scale1",
                    "quant_scale1",
                    "deq_scale2",
                    "dequant_scale2",
                    "dequant_scale_query",
                    "quant_scale_p",
                    "key_rope_antiquant_scale",
                    "dequant_scale_key_rope",
                    "query_dtype",
                    "key_dtype",
                    "value_dtype",
                    "query_rope_dtype",
                    "key_rope_dtype",
                    "key_shared_prefix_dtype",
                    "value_shared_prefix_dtype",
                    "dequant_scale_query_dtype",
                    "dequant_scale_key_dtype",
                    "dequant_scale_value_dtype",
                    "dequant_scale_key_rope_dtype",
                    "out_dtype"});
  TORCH_CHECK_NOT_IMPLEMENTED(query.scalar_type() != at::kChar, op,
                              ": an int8 query is not implemented");
  TORCH_CHECK_NOT_IMPLEMENTED(arguments["query_quant_mode"].integer() == 0, op,
                              ": query_quant_mode is not implemented");
  check.check_tensor("query", query, {at::kHalf, at::kBFloat16});
  check.check_tensor("value", value, {query.scalar_type(), at::kChar, at::kInt});

  const std::string_view name = arguments["input_layout"].text();
  const c10::ArrayRef<std::string_view> known(kLayouts.data(), layouts);
  TORCH_CHECK(std::ranges::count(known, name) > 0, op, ": input_layout must be one of ", known,
              ", but got ", name);
  layout = name.substr(0, name.find('_'));
  out_layout = name.substr(name.find('_') + 1);

  const Argument count = arguments.any_of({"num_heads", "num_query_heads"});
  const std::int64_t heads = count.integer();
  TORCH_CHECK(heads > 0 && heads <= kMostHeads, op, ": ", count.name, " should be greater than 0 ",
              "and at most ", kMostHeads, ", but got ", heads);
  const std::int64_t given = arguments["num_key_value_heads"].integer();
  TORCH_CHECK(given == 0 || (given > 0 && heads % given == 0), op, ": num_key_value_heads must ",
              "divide ", count.name, ", ", heads, ", but got ", given);
  queries = extents_of(check, "query", query, layout, heads);
  values =
      extents_of(check, "value", value, cache_layout("value", value), given == 0 ? heads : given);
}

std::string_view Operands::cache_layout(const char* argument, const at::Tensor& cache) const {
  if (!paged) return layout;
  check.check_rank(argument, cache, 3, 5);
  return cache.dim() == 3 ? "PSH" : cache.dim() == 4 ? "PNSD" : "PNCSD";
}

Results Operands::new_results() const {
  return {
      new_output(out_sizes(), out_scale ? at::kChar : query.scalar_type(), query),
      wants_lse ? new_output(lse_sizes(), at::kFloat, query) : new_output({0}, at::kFloat, query)};
}

void check_both_or_neither(const Call& check, const Argument& one, const Argument& other) {
  check.require(bool(one) == bool(other), one.name, " and ", other.name,
                " must be given together, but got only ", one ? one.name : other.name);
}

void check_options(const Operands& in, const Arguments& arguments) {
  const Call& check = in.check;
  check_cache(in, arguments);
  check_rope(in, arguments);
  const std::int64_t precision = arguments["inner_precise"].integer();
  check.require(precision >= 0 && precision <= 3, "inner_precise must be 0 to 3, but got ",
                precision);
  check.check_tensor("atten_mask", arguments["atten_mask"].tensor(),
                     {at::kBool, at::kChar, at::kByte});
  check.check_tensor("pse_shift", arguments["pse_shift"].tensor(), {in.query.scalar_type()});
  check.check_rank("pse_shift", arguments["pse_shift"].tensor(), 4, 4);
  const at::Tensor& sink = arguments["learnable_sink"].tensor();
  check.check_tensor("learnable_sink", sink, {at::kBFloat16, at::kHalf});
  check.check_shape("learnable_sink", sink, {{in.queries.heads}});
  check_both_or_neither(check, arguments["key_shared_prefix"], arguments["value_shared_prefix"]);
  for (const char* name : {"query_padding_size", "kv_padding_size", "key_shared_prefix"}) {
    check.require(!arguments[name] || (!in.packed() && !arguments["query_rope"]), name,
                  " cannot be used with query_rope or a layout that has a T");
  }

  const Argument offset = arguments.any_of({"quant_offset2", "quant_offset_out"});
  if (offset) check_both_or_neither(check, offset, in.out_scale);
  if (!in.out_scale) return;
  const at::Tensor& scale = in.out_scale.tensor();
  check.check_tensor(in.out_scale.name, scale, {at::kFloat, at::kBFloat16});
  const std::int64_t channels = in.queries.heads * in.values.width;
  check.require(scale.sym_numel() == 1 || scale.sym_numel() == channels, in.out_scale.name,
                " must hold 1 or ", channels, " values, but got shape ", scale.sym_sizes());
  check.check_tensor(offset.name, offset.tensor(), {scale.scalar_type()});
  check.check_shape(offset.name, offset.tensor(), {scale.sym_sizes()});
}

}  // namespace foothill::npu::attention::inference
