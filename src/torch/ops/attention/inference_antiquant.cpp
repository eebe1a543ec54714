// The scales and offsets of a cache that holds integers.

#include <array>
#include <optional>

#include "torch/ops/attention/inference.h"
#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu::attention::inference {
namespace {

/// What the scales vary with, in each antiquant mode.
constexpr std::array<std::string_view, 6> kScaleLayouts{"ND", "BS", "N", "BNS", "PS", "PNS"};
constexpr std::int64_t kPerChannel = 0;
constexpr std::int64_t kPerToken = 1;

/// The arguments for the key or for the value, whose heads are `width` wide.
struct Antiquant {
  const char* scale;
  const char* offset;
  const char* mode;
  std::int64_t width;
  /// Its part of arguments that serve both.
  std::optional<std::int64_t> half = {};
};

Grid scale_grid(const Inference& in, const Antiquant& of, const char* name, const Tensor& given) {
  const Call& call = in.call;
  const std::int64_t mode = call.integer_or(of.mode, kPerChannel);
  std::string_view layout = kScaleLayouts.at(mode);
  Extents extents{in.values.batch, in.values.heads, in.values.tokens, of.width};
  call.require(in.paged || !layout.starts_with('P'), of.mode, " ", mode, " needs a block_table");
  if (layout.starts_with('B')) {
    call.require(in.paged || !in.packed(), of.mode, " ", mode, " cannot be used in the layout ",
                 in.layout, " without a block_table");
    const bool covers = given.dim() > 0 && may_hold(given.sym_size(-1).sym_ge(in.key_tokens));
    extents.batch = in.sequences;
    extents.tokens = covers ? given.sym_size(-1) : in.key_tokens;
  }
  if (mode == kPerChannel && given.sym_numel() == 1) {
    layout = "N";
    extents.heads = 1;
  } else if (mode == kPerChannel) {
    call.require(given.sym_numel() == extents.heads * of.width, "with ", of.mode, " 0, ", name,
                 " must hold 1 value or ", extents.heads, " by ", of.width, ", but got shape ",
                 given.sym_sizes());
  } else if (mode == kPerToken) {
    call.check_shape(name, given, {sizes_of(extents, layout), {1, extents.batch, extents.tokens}});
  } else {
    call.check_shape(name, given, {sizes_of(extents, layout)});
  }
  if (!call.has_values()) return {};
  Tensor values = given.to(at::kFloat);
  if (mode <= kPerToken) values = values.reshape_symint(sizes_of(extents, layout));
  return {layout.starts_with('P') ? in.pages_in_use(values) : values, layout};
}

CacheGrids cache_scales(const Inference& in, const Antiquant& of) {
  const Tensor scale = in.call.tensor(of.scale, kFloats);
  const Tensor offset = in.call.shaped(of.offset, kFloats, {scale.sym_sizes()});
  const auto part = [&](const Tensor& tensor) { return of.half ? tensor[*of.half] : tensor; };
  const Tensor own = part(scale);
  return {scale_grid(in, of, of.scale, own),
          offset.defined() ? scale_grid(in, of, of.offset, part(offset)) : Grid(),
          in.call.integer_or(of.mode, kPerChannel) == kPerChannel && own.sym_numel() > 1};
}

void add_separate_scales(Inference& in, const char* key_scale, const char* value_scale,
                         const char* key_offset, const char* value_offset) {
  const Call& call = in.call;
  const char* key_mode = call.spelling({"key_antiquant_mode", "key_quant_mode"});
  const char* value_mode = call.spelling({"value_antiquant_mode", "value_quant_mode"});
  call.implemented(call.integer(key_mode) != 6, key_mode, " 6");
  const std::int64_t of_key = call.integer(key_mode, 0, kScaleLayouts.size() - 1);
  const std::int64_t of_value = call.integer(value_mode);
  call.require(of_key == of_value || (of_key == kPerChannel && of_value == kPerToken), key_mode,
               " and ", value_mode, " must be equal, or 0 and 1, but got ", of_key, " and ",
               of_value);
  if (call.given("antiquant_scale")) {
    report_ignored(call, "antiquant_scale", c10::str("beside ", key_scale));
  }
  in.problem.key_scales = cache_scales(in, {key_scale, key_offset, key_mode, in.queries.width});
  in.problem.value_scales =
      cache_scales(in, {value_scale, value_offset, value_mode, in.values.width});
}

void add_stacked_scales(Inference& in) {
  const Call& call = in.call;
  if (call.has("antiquant_mode")) call.mode("antiquant_mode", {kPerChannel, kPerToken});
  const Tensor both = call.tensor("antiquant_scale");
  call.require(
      both.dim() > 0 && both.sym_size(0) == 2,
      "antiquant_scale must have a first dimension of 2, for key and value, but got shape ",
      both.sym_sizes());
  const auto half = [&](std::int64_t width, std::int64_t index) {
    return cache_scales(in,
                        {"antiquant_scale", "antiquant_offset", "antiquant_mode", width, index});
  };
  in.problem.key_scales = half(in.queries.width, 0);
  in.problem.value_scales = half(in.values.width, 1);
}

}  // namespace

void add_antiquant(Inference& in) {
  const Call& call = in.call;
  const char* key_scale = call.spelling({"key_antiquant_scale", "dequant_scale_key"});
  const char* value_scale = call.spelling({"value_antiquant_scale", "dequant_scale_value"});
  const char* key_offset = call.spelling({"key_antiquant_offset", "dequant_offset_key"});
  const char* value_offset = call.spelling({"value_antiquant_offset", "dequant_offset_value"});
  const bool separate = call.given_together(key_scale, value_scale);
  if (call.given_together(key_offset, value_offset)) {
    call.given_together(key_offset, key_scale);
  }
  if (call.given("antiquant_offset")) {
    call.given_together("antiquant_offset", "antiquant_scale");
  }
  const bool scaled = separate || call.given("antiquant_scale");
  const char* name = separate ? key_scale : "antiquant_scale";
  call.require(scaled != in.value.is_floating_point(),
               "key and value need scales if they hold integers, and only then, but got ",
               dtype_name(in.value.scalar_type()), scaled ? " with " : " without ",
               scaled ? name : "scales");
  if (separate) return add_separate_scales(in, key_scale, value_scale, key_offset, value_offset);
  if (scaled) add_stacked_scales(in);
}

}  // namespace foothill::npu::attention::inference
