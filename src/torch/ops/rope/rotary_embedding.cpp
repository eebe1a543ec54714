// Rotary embedding with angles looked up by position, and DeepSeek's interleaved form.

#include <ATen/ops/cat.h>

#include <numeric>

#include "torch/ops/core/atb_outputs.h"
#include "torch/ops/rope/rotary_embedding.h"

namespace foothill::npu::rotary_embedding_ops {
namespace {

constexpr std::int64_t kMaxWidth = 1024;

/// Rotates the first elements of each head. A row of `angles` is a token's cosines, then its sines.
Tensor rotate_heads(const Tensor& x, std::int64_t head_size, const Tensor& angles, bool neox) {
  const std::int64_t tokens = angles.size(0);
  const std::int64_t width = angles.size(1);
  if (x.numel() == 0) return x.new_empty(x.sizes());
  const Tensor heads = x.reshape({tokens, -1, head_size});
  const auto table = [&](std::int64_t first) {
    const Tensor half = angles.narrow(1, first, width / 2).unsqueeze(1);
    return neox ? half.repeat({1, 1, 2}) : half.repeat_interleave(2, -1);
  };
  // The kernel reads one dtype, and wider angles must not be rounded.
  const Tensor front =
      heads.narrow(2, 0, width).to(c10::promoteTypes(x.scalar_type(), angles.scalar_type()));
  const char* const mode = neox ? "half" : "interleave";
  const Results rotated = invoke("npu_rotary_mul", {front, table(0), table(width / 2), mode});
  Tensor out = rotated[0].toTensor().to(x.scalar_type());
  if (width < head_size) out = at::cat({out, heads.slice(2, width)}, 2);
  return out.view(x.sizes());
}

void check_heads(const Call& call, const char* name, const Tensor& x, const c10::SymInt& tokens,
                 std::int64_t head_size) {
  const c10::SymInt row = x.dim() == 3 ? x.sym_size(1) * x.sym_size(2) : x.sym_size(1);
  call.require(x.sym_size(0) == tokens && row % head_size == 0, name, " must have ", tokens,
               " tokens, with heads of head_size = ", head_size, ", but got shape ", x.sym_sizes());
}

std::size_t hash_of_row(const Tensor& dense, std::int64_t row) {
  const std::size_t bytes = dense.size(1) * dense.element_size();
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(dense.const_data_ptr()) + row * bytes, bytes});
}

/// Upstream keeps the first table that a process passes, and reads no other.
void report_changed_table(const Call& call, const Tensor& cache, const Tensor& positions,
                          const Tensor& angles) {
  if (!finds_hazards()) return;
  static const std::vector<std::size_t> first = [&] {
    const Tensor dense = cache.contiguous();
    std::vector<std::size_t> hashes(dense.size(0));
    for (std::int64_t row = 0; row < dense.size(0); ++row) hashes[row] = hash_of_row(dense, row);
    return hashes;
  }();
  const Integers rows = integers_of(positions);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] < std::ssize(first) && first[rows[i]] == hash_of_row(angles, i)) continue;
    return report_argument(call,
                           "cos_sin_cache differs from the first one of this process, which is the "
                           "only one that the chip reads",
                           "Use npu_mrope or npu_rotary_mul for a second table.");
  }
}

Results rotary_embedding(const Call& call) {
  const Tensor query = call.tensor("query", kHalves, 2, 3);
  const Tensor key = call.tensor("key", {query.scalar_type()}, 2, 3);
  const std::int64_t head_size = call.integer("head_size", 2, kMaxWidth);
  const Tensor cache = call.tensor("cos_sin_cache", {query.scalar_type(), at::kFloat}, 2);
  call.require(cache.sym_size(1) == head_size && head_size % 2 == 0,
               "cos_sin_cache must have an even width of head_size = ", head_size,
               ", but got shape ", cache.sym_sizes());
  const Tensor positions = call.indices("positions", 0, cache.sym_size(0) - 1).flatten();
  for (const char* name : {"query", "key"}) {
    check_heads(call, name, call.tensor(name), positions.sym_size(0), head_size);
    check_atb_output(call, name);
  }
  const bool neox = call.flag("is_neox_style");
  if (!call.has_values()) return {};
  const Tensor angles = cache.index_select(0, positions).contiguous();
  report_changed_table(call, cache, positions, angles);
  const Tensor new_key = rotate_heads(key, head_size, angles, neox);
  query.copy_(rotate_heads(query, head_size, angles, neox));
  key.copy_(new_key);
  return {};
}

/// Empty for plain rope.
Integers checked_sections(const Call& call, std::int64_t width, bool interleaved) {
  Integers sections = call.integers("mrope_section", 0, kMaxWidth);
  if (sections.empty() || sections == Integers{0, 0, 0}) return {};
  const std::vector<Integers> known{{16, 24, 24}, {24, 20, 20}, {8, 12, 12}, {16, 16, 16, 16}};
  call.require(std::ranges::count(known, sections) > 0,
               "mrope_section must be "
               "[0, 0, 0], [16, 24, 24], [24, 20, 20], [8, 12, 12] or [16, 16, 16, 16], but got ",
               c10::IntArrayRef(sections));
  call.require(2 * std::reduce(sections.begin(), sections.end()) == width,
               "mrope_section must add up to half the width of cos_sin_cache, ", width,
               ", but got ", c10::IntArrayRef(sections));
  call.require(!interleaved || sections.size() == 3,
               "cache_mode 'interleave' needs 3 sections, but got 4");
  return sections;
}

/// Each frequency takes its angle from one row of `positions`.
Tensor mixed_angles(const Tensor& cache, const Tensor& positions, const Integers& sections,
                    bool interleaved) {
  const auto of_axis = [&](std::int64_t axis) {
    return cache.index_select(0, positions[axis]).unflatten(1, {2, cache.size(1) / 2});
  };
  const Tensor angles = of_axis(0);
  std::int64_t first = sections[0];
  for (std::int64_t axis = 1; axis < std::ssize(sections); first += sections[axis++]) {
    const auto part = [&](const Tensor& all) {
      return interleaved ? all.slice(2, axis, 3 * sections[axis], 3)
                         : all.narrow(2, first, sections[axis]);
    };
    part(angles).copy_(part(of_axis(axis)));
  }
  return angles.flatten(1);
}

Results mrope(const Call& call) {
  const bool neox = call.word("rotary_mode", {"half", "interleave"}) == "half";
  const std::string_view mode = call.given("cache_mode") ? call.text("cache_mode") : "default";
  call.require(mode == "default" || mode == "interleave",
               "cache_mode only support default or interleave, but got '", mode, "'");
  const Tensor query = call.tensor("query", kFloats, 2);
  const Tensor key = call.tensor("key", {query.scalar_type()}, 2);
  const Tensor cache = call.tensor("cos_sin_cache", {query.scalar_type()}, 2);
  const std::int64_t head_size = call.integer("head_size", 1, kMaxWidth);
  const std::int64_t width = cache.sym_size(1).guard_int(__FILE__, __LINE__);
  const std::int64_t step = 64 / query.element_size();
  call.require(head_size % step == 0 && width % step == 0 && width > 0 && width <= head_size,
               "head_size and the width of cos_sin_cache must be multiples of ", step,
               ", the second no larger, but got ", head_size, " and ", width);
  const Integers sections = checked_sections(call, width, mode == "interleave");
  const c10::SymInt tokens = query.sym_size(0);
  call.shaped("positions", kIndices,
              {sections.empty() ? c10::SymDimVector{tokens}
                                : c10::SymDimVector{std::ssize(sections), tokens}});
  check_heads(call, "query", query, tokens, head_size);
  check_heads(call, "key", key, tokens, head_size);
  if (!call.has_values()) return {call.empty_like(query), call.empty_like(key)};
  const Tensor positions = call.indices("positions", 0, cache.size(0) - 1);
  const Tensor angles = sections.empty()
                            ? cache.index_select(0, positions)
                            : mixed_angles(cache, positions, sections, mode == "interleave");
  return {rotate_heads(query, head_size, angles, neox), rotate_heads(key, head_size, angles, neox)};
}

Results npu_interleave_rope(const Call& call) {
  const Tensor x = call.tensor("x", kHalves, 4);
  const c10::SymInt batch = x.sym_size(0);
  const c10::SymInt width = x.sym_size(3);
  const bool any_width = is_chip(Generation::k950);
  call.require(any_width ? width % 2 == 0 : width == 64, "the last dimension of x must be ",
               any_width ? "even" : "64", ", but got shape ", x.sym_sizes());
  const Tensor cos = call.shaped("cos", {x.scalar_type()},
                                 {{batch, 1, x.sym_size(2), width}, {batch, 1, 1, width}});
  const Tensor sin = call.like("sin", cos);
  return {call.has_values() ? interleave_rope(x, cos, sin) : call.empty_like(x)};
}

const Operators kOperators{
    {.schema = "atb::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, "
               "int head_size, Tensor cos_sin_cache, bool is_neox_style) -> ()",
     .run = rotary_embedding,
     .tuned = true,
     .notes = "A chip keeps using the first `cos_sin_cache` that a process passes. Here each call "
              "uses its own, and passing a different one is a hazard."},
    {.schema = "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, "
               "int head_size, *, int[]? mrope_section=None, str? rotary_mode='half', "
               "str? cache_mode='default') -> (Tensor, Tensor)",
     .run = mrope,
     .tuned = true},
    {.schema = "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
     .run = npu_interleave_rope,
     .tuned = true},
};

}  // namespace
}  // namespace foothill::npu::rotary_embedding_ops
