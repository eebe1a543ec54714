// The operators of MindIE-SD: its laser attention, and the steps around it in a diffusion model.

#include <ATen/ops/native_layer_norm.h>

#include <limits>

#include "chip/chip.h"
#include "torch/ops/attention/arguments.h"
#include "torch/ops/attention/problem.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::attention::mindiesd {
namespace {

/// Sequences are padded to a multiple of this.
constexpr std::int64_t kLaserBlock = 256;

constexpr std::int64_t kLaserWidth = 128;

/// What the chip's kernel assumes without a check, and the arguments that it never reads. Nor does
/// it read next_tokens and is_highPrecision, but its callers always pass those.
void report_laser_hazards(const char* op, const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const at::Tensor& key = arguments["key"].tensor();
  if (query.scalar_type() != at::kHalf || query.size(3) != kLaserWidth ||
      query.size(2) % kLaserBlock != 0 || key.size(2) % kLaserBlock != 0) {
    report_argument(op,
                    c10::str("the chip assumes float16, heads of 128 and lengths in multiples of ",
                             "256, but got ", dtype_name(query.scalar_type()), " of shapes ",
                             query.sizes(), " and ", key.sizes()),
                    "Cast and pad the operands, and count the padding keys in pre_tokens.");
  }
  for (const char* name : {"atten_mask", "alibi_mask", "drop_mask"}) {
    if (arguments[name]) report_ignored(op, name, "in laser attention");
  }
  if (arguments["keep_prob"].real() != 1) report_ignored(op, "keep_prob", "in laser attention");
  if (arguments["input_layout"].text() != "BNSD") {
    report_ignored(op, "input_layout", "in laser attention, and reads BNSD");
  }
}

Results laser_attention(const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const at::Tensor& key = arguments["key"].tensor();
  const at::Tensor& value = arguments["value"].tensor();
  const Call check("mindiesd.la", "query", query);
  const char* op = check.op();
  TORCH_CHECK(!is_chip(Generation::k950), op, " is not built for ", current_chip().name);
  TORCH_CHECK_VALUE(query.dim() == 4, op, ": The first input dimension of la must be 4 but got ",
                    query.dim());
  check.check_tensor("query", query, {at::kHalf, at::kBFloat16});
  for (const char* name : {"query", "key", "value"}) {
    const at::Tensor& tensor = arguments.required(name);
    check.check_tensor(name, tensor, {query.scalar_type()});
    check.check_rank(name, tensor, 4, 4);
    check.check_not_empty(name, tensor);
  }
  const Extents queries =
      extents_of(check, "query", query, "BNSD", arguments["head_num"].integer());
  const Extents keys{queries.batch, key.sym_size(1).guard_int(__FILE__, __LINE__), key.sym_size(2),
                     queries.width};
  TORCH_CHECK(queries.heads % keys.heads == 0, op,
              ": the number of key heads must divide head_num, ", queries.heads, ", but got ",
              keys.heads);
  check.check_shape("key", key, {sizes_of(keys, "BNSD")});
  check.check_shape("value", value, {key.sym_sizes()});
  const std::int64_t given = arguments["pre_tokens"].integer();
  const std::int64_t padding = given == std::numeric_limits<std::int32_t>::max() ? 0 : given;
  TORCH_CHECK(padding >= 0 && padding < kLaserBlock && padding < keys.tokens, op,
              ": pre_tokens counts the padding at the end of the ", keys.tokens,
              " keys, and must be ", "below that and below ", kLaserBlock,
              ", or 2147483647 for none, but got ", given);

  const at::Tensor out = new_output(query.sym_sizes(), at::kFloat, query);
  const at::Tensor lse = new_output(query.sym_sizes().slice(0, 3), at::kFloat, query);
  if (query.is_meta()) return {lse, out};
  report_laser_hazards(op, arguments);
  const c10::Half scale = static_cast<float>(arguments["scale_value"].real());
  Problem problem(queries, keys, query.scalar_type(), scale);
  for (std::int64_t i = 0; i < query.size(0); ++i)
    problem.add_item({0, query.size(2)}, {0, key.size(2) - padding});
  problem.attention.out_dtype = DType::kFloat32;
  problem.query = Grid(query, "BNSD");
  problem.key = Grid(key, "BNSD");
  problem.value = Grid(value, "BNSD");
  problem.out = Grid(out, "BNSD");
  problem.forward();
  return {mark_unwritten(lse), out};
}

Results laser_preprocess(const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const Call check("mindiesd.la_preprocess", "query", query);
  const std::int64_t step = arguments["align_len"].integer();
  check.require(step > 0 && step <= std::numeric_limits<std::int32_t>::max(),
                "align_len must be positive and fit int32, but got ", step);
  check.check_tensor("query", query, {at::kHalf, at::kBFloat16});
  Results results;
  for (const char* name : {"query", "key", "value"}) {
    const at::Tensor& tensor = arguments.required(name);
    check.check_tensor(name, tensor, {query.scalar_type()});
    check.check_rank(name, tensor, 4, 4);
    const c10::SymInt tokens = tensor.sym_size(1);
    // Upstream gives all three results the query's other sizes.
    check.check_shape(name, tensor,
                      {{query.sym_size(0), tokens, query.sym_size(2), query.sym_size(3)}});
    const at::Tensor padded = new_output({query.sym_size(0), query.sym_size(2),
                                          (tokens + (step - 1)) / step * step, query.sym_size(3)},
                                         at::kHalf, query);
    if (!query.is_meta()) {
      padded.slice(2, 0, tensor.size(1)).copy_(tensor.transpose(1, 2));
      padded.slice(2, tensor.size(1)).zero_();
    }
    results.emplace_back(padded);
  }
  return results;
}

/// The result, the means and the reciprocal deviations, in float32.
std::array<at::Tensor, 3> normalize(const Call& check, const Arguments& arguments,
                                    const Argument& input, c10::SymIntArrayRef shape,
                                    double epsilon) {
  const at::Tensor& x = input.tensor();
  check.check_tensor(input.name, x, {at::kHalf, at::kBFloat16, at::kFloat});
  const std::int64_t leading = x.dim() - std::ssize(shape);
  check.require(!shape.empty() && leading >= 0 && x.sym_sizes().slice(leading).equals(shape),
                "the shape of ", input.name, " must end in ", shape, ", but got ", x.sym_sizes());
  const auto parameter = [&](const char* name) -> std::optional<at::Tensor> {
    const at::Tensor& tensor = arguments[name].tensor();
    check.check_tensor(name, tensor, {x.scalar_type(), at::kFloat});
    check.check_shape(name, tensor, {shape});
    return tensor.defined() && !x.is_meta() ? std::optional(tensor.to(at::kFloat)) : std::nullopt;
  };
  const auto weight = parameter("weight");
  const auto bias = parameter("bias");
  if (x.is_meta()) {
    c10::SymDimVector reduced(x.sym_sizes().slice(0, leading));
    reduced.resize(x.dim(), 1);
    return {new_output(x.sym_sizes(), at::kFloat, x), new_output(reduced, at::kFloat, x),
            new_output(reduced, at::kFloat, x)};
  }
  const auto [y, mean, scale] =
      at::native_layer_norm_symint(x.to(at::kFloat), shape, weight, bias, epsilon);
  return {y, mean, scale};
}

Results in_dtype_of(const at::Tensor& x, const std::array<at::Tensor, 3>& tensors) {
  Results results;
  for (const at::Tensor& tensor : tensors) {
    results.emplace_back(x.is_meta() ? new_output(tensor.sym_sizes(), x.scalar_type(), x)
                                     : tensor.to(x.scalar_type()));
  }
  return results;
}

/// Every impl_mode gets the precise result.
Results layer_norm(const Arguments& arguments) {
  const Argument input = arguments["input"];
  const Call check("mindiesd.layernorm", input.name, input.tensor());
  const std::int64_t mode = arguments["impl_mode"].integer();
  check.require(mode >= 0 && mode <= 2, "impl_mode must be 0, 1 or 2, but got ", mode);
  const std::vector<std::int64_t> shape = arguments.integers(arguments["normalized_shape"]);
  const c10::SymDimVector sizes(shape.begin(), shape.end());
  return in_dtype_of(input.tensor(),
                     normalize(check, arguments, input, sizes, arguments["eps"].real()));
}

Results adaptive_layer_norm_v2(const Arguments& arguments) {
  const at::Tensor& x = arguments["x"].tensor();
  const Call check(arguments.op(), "x", x);
  check.check_rank("x", x, 2, 8);
  // One row for each sequence, with or without its axis of tokens.
  c10::SymDimVector row(x.sym_sizes());
  row[x.dim() - 2] = 1;
  c10::SymDimVector squeezed = row;
  squeezed.erase(squeezed.end() - 2);
  for (const char* name : {"scale", "shift"}) {
    check.check_tensor(name, arguments.required(name), {x.scalar_type()});
    check.check_shape(name, arguments.required(name), {squeezed, row});
  }
  const Argument epsilon = arguments["epsilon"];
  const auto results =
      normalize(check, arguments, arguments["x"], {row.back()}, epsilon ? epsilon.real() : 1e-5);
  if (!x.is_meta()) {
    const auto factor = [&](const char* name) {
      return arguments[name].tensor().to(at::kFloat).reshape_symint(row);
    };
    results[0].mul_(factor("scale").add(1)).add_(factor("shift"));
  }
  return in_dtype_of(x, results);
}

Results adaptive_layer_norm(const Arguments& arguments) {
  return {adaptive_layer_norm_v2(arguments).front()};
}

const Entries kEntries{
    {.name = "mindiesd::la"},
    {.name = "mindiesd::la_preprocess", .tuned = false},
    {.name = "mindiesd::adaln", .tuned = false},
    {.name = "mindiesd::adaln_v2", .tuned = false},
    {.name = "mindiesd::layernorm", .tuned = false},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindiesd, m) {
  m.def(
      "la(Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, "
      "Tensor? alibi_mask=None, Tensor? drop_mask=None, float scale_value=1.0, int head_num=2, "
      "str input_layout='BNSD', float keep_prob=1.0, int pre_tokens=2147483647, "
      "int next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor)",
      by_name<laser_attention>());
  m.def(
      "la_preprocess(Tensor query, Tensor key, Tensor value, int align_len=256) "
      "-> (Tensor, Tensor, Tensor)",
      by_name<laser_preprocess>());
  const char* const adaptive =
      "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
      "float? epsilon=1e-5) -> ";
  define(m, by_name<adaptive_layer_norm>(), {}, "adaln", adaptive, "Tensor");
  define(m, by_name<adaptive_layer_norm_v2>(), {}, "adaln_v2", adaptive,
         "(Tensor, Tensor, Tensor)");
  m.def(
      "layernorm(Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, int impl_mode=0) -> (Tensor, Tensor, Tensor)",
      by_name<layer_norm>());
}

}  // namespace foothill::npu::attention::mindiesd
