// Rotary embedding with angles looked up by position, and DeepSeek's interleaved form.

#include <numeric>

#include "kernels/rowwise/copy_blocks.h"
#include "torch/ops/core/atb_outputs.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/rope/rotation.h"

namespace foothill::npu::rotary_embedding_ops {
namespace {

constexpr std::int64_t kMaxWidth = 1024;

/// A cosine and a sine for each rotated element of each token.
struct Angles {
  /// Each token takes the row of `cache` that `rows` names: cosines, and then sines.
  Angles(const Call& call, const Tensor& cache, const Integers& rows, bool neox)
      : mode(neox ? "half" : "interleave"),
        cos(call.empty({std::ssize(rows), 1, cache.size(1)}, cache.scalar_type())),
        sin(call.empty_like(cos)) {
    const std::int64_t half = cache.size(1) / 2, step = cache.stride(1);
    // Both elements of a pair have one angle.
    const std::array block{BlockAxis{2, neox ? half : 1, 0}, BlockAxis{half, neox ? 1 : 2, step}};
    std::vector<BlockCopy> copies(rows.size());
    for (const Tensor* table : {&cos, &sin}) {
      const std::int64_t first = table == &sin ? half * step : 0, stride = cache.stride(0);
      for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
        copies[i] = {2 * half * i, rows[i] * stride + first};
      }
      copy_blocks(cache.const_data_ptr(), output_data(*table), cache.element_size(), block, copies,
                  kernel_context());
    }
  }

  /// Rotates the first elements of each head of `x` into `out`, which may be `x`.
  void rotate(const Tensor& x, std::int64_t head_size, const Tensor& out) const {
    if (x.numel() == 0) return;
    // The kernel reads one dtype, and wider angles must not be rounded.
    const Tensor heads = x.reshape({x.size(0), -1, head_size}).to(cos.scalar_type());
    const bool is_direct = out.dtype() == cos.dtype() && out.is_contiguous();
    const Tensor target = is_direct ? out.view(heads.sizes()) : heads.new_empty(heads.sizes());
    if (cos.size(2) < head_size) target.slice(2, cos.size(2)).copy_(heads.slice(2, cos.size(2)));
    write_rotated(heads, cos, sin, mode, target);
    if (!is_direct) out.copy_(target.view(out.sizes()));
  }

  std::string_view mode;
  Tensor cos, sin;
};

void check_heads(const Call& call, const char* name, const Tensor& x, const c10::SymInt& tokens,
                 std::int64_t head_size) {
  const c10::SymInt row = x.dim() == 3 ? x.sym_size(1) * x.sym_size(2) : x.sym_size(1);
  call.require(x.sym_size(0) == tokens && row % head_size == 0, name, " must have ", tokens,
               " tokens, with heads of head_size = ", head_size, ", but got shape ", x.sym_sizes());
}

std::size_t hash_of_row(const Tensor& dense, std::int64_t row) {
  const std::size_t bytes = dense.element_size();
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(dense.const_data_ptr()) + row * dense.stride(0) * bytes,
       dense.size(1) * bytes});
}

/// Upstream keeps the first table that a process passes, and reads no other.
void report_changed_table(const Call& call, const Tensor& cache, const Integers& rows) {
  if (!finds_hazards()) return;
  const Tensor dense = with_dense_rows(cache);
  static const std::vector<std::size_t> first = [&] {
    std::vector<std::size_t> hashes(dense.size(0));
    for (std::int64_t row = 0; row < dense.size(0); ++row) hashes[row] = hash_of_row(dense, row);
    return hashes;
  }();
  for (const std::int64_t row : rows) {
    if (row < std::ssize(first) && first[row] == hash_of_row(dense, row)) continue;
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
  const c10::SymInt tokens = call.tensor("positions", kIndices).sym_numel();
  for (const char* name : {"query", "key"}) {
    check_heads(call, name, call.tensor(name), tokens, head_size);
    check_atb_output(call, name);
  }
  const bool neox = call.flag("is_neox_style");
  if (!call.has_values()) return {};
  const Integers positions = call.integers("positions", 0, cache.size(0) - 1);
  report_changed_table(call, cache, positions);
  const Angles angles(call, cache, positions, neox);
  // What shares memory with the query must be read before that is written.
  const Tensor old_key = overlap(query, key) ? key.clone() : key;
  angles.rotate(query, head_size, query);
  angles.rotate(old_key, head_size, key);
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
  const Tensor new_query = call.empty_like(query), new_key = call.empty_like(key);
  if (!call.has_values()) return {new_query, new_key};
  Integers rows = call.integers("positions", 0, cache.size(0) - 1);
  Tensor table = cache;
  if (!sections.empty()) {
    table = mixed_angles(cache, call.tensor("positions"), sections, mode == "interleave");
    rows.resize(table.size(0));
    std::iota(rows.begin(), rows.end(), 0);
  }
  const Angles angles(call, table, rows, neox);
  angles.rotate(query, head_size, new_query);
  angles.rotate(key, head_size, new_key);
  return {new_query, new_key};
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
