// Lays out tokens by expert for inference: dropped, padded, counted and quantised on the way.

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>
#include <vector>

#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/moe/expert_rows.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"

// The dispatcher passes a SymInt by value.
// NOLINTBEGIN(performance-unnecessary-value-param)
namespace foothill::npu::moe_routing {
namespace {

using OptionalTensor = std::optional<Tensor>;

constexpr const char* kInitRouting = "npu_moe_init_routing_v2";

enum class Counting : std::uint8_t { kEnds, kSizes, kIndexedSizes };
enum class QuantMode : std::int8_t { kNone = -1, kStatic, kDynamic };

/// Which experts live here, and how many rows they take.
struct Routing {
  std::int64_t experts;
  std::int64_t first;
  std::int64_t end;
  std::optional<std::int64_t> capacity;  ///< Each expert's rows, if they are dropped and padded.
};

Routing checked_routing(std::int64_t experts, c10::IntArrayRef range, std::int64_t drop_pad_mode,
                        std::int64_t capacity, Counting counting, const c10::SymInt& tokens) {
  const std::int64_t most = counting == Counting::kIndexedSizes ? 5120 : 10240;
  TORCH_CHECK(experts >= 1 && experts <= most, kInitRouting, ": expert_num must be from 1 to ",
              most, ", but got ", experts);
  TORCH_CHECK(
      range.empty() ||
          (range.size() == 2 && range[0] >= 0 && range[0] < range[1] && range[1] <= experts),
      kInitRouting,
      ": active_expert_range must be a start and a later end, from 0 to expert_num = ", experts,
      ", but got ", range);
  Routing routing{experts, range.empty() ? 0 : range[0], range.empty() ? experts : range[1], {}};
  if (drop_pad_mode == 0) return routing;
  TORCH_CHECK(routing.end - routing.first == experts, kInitRouting, ": with drop_pad_mode 1, ",
              "active_expert_range must hold all ", experts, " experts, but got ", range);
  TORCH_CHECK(capacity > 0 && tokens >= capacity, kInitRouting, ": expert_capacity must be from 1 ",
              "to the number of tokens, ", tokens, ", but got ", capacity);
  routing.capacity = capacity;
  return routing;
}

void check_routing_scales(const Call& check, const Tensor& x, const Tensor& scale,
                          const Tensor& offset, QuantMode mode, const Routing& routing) {
  check.check_tensor("scale", scale, {at::kFloat});
  check.check_tensor("offset", offset, {at::kFloat});
  if (mode == QuantMode::kStatic) {
    TORCH_CHECK(scale.defined() && offset.defined(), kInitRouting,
                ": quant_mode 0 needs scale and offset, but got None");
    check.check_shape("scale", scale, {{1}});
    check.check_shape("offset", offset, {{1}});
    return;
  }
  TORCH_CHECK(!offset.defined(), kInitRouting, ": offset must be None unless quant_mode is 0");
  if (mode == QuantMode::kNone) {
    check.check_shape("scale", scale, {{x.sym_size(0)}});
  } else if (x.sym_size(0) != 0) {
    check.check_shape("scale", scale,
                      {{1, x.sym_size(1)}, {routing.end - routing.first, x.sym_size(1)}});
  }
}

/// Where each choice of an expert goes.
struct Placement {
  RowTerms tokens;   ///< From rows of x to expanded rows.
  RowTerms experts;  ///< From active experts to expanded rows.
  Integers sizes;    ///< Of each active expert's group, before anything is dropped.
};

Placement place(const Tensor& expert_idx, const Routing& routing, std::int64_t rows, bool scatter,
                const Tensor& row_idx) {
  Integers keys = integers_of(expert_idx);
  // Gating gives a finished token expert_num, and expert maps give -1: both mean no expert.
  check_range(kInitRouting, "expert_idx", keys, -1, routing.experts);
  for (std::int64_t& key : keys) key = key < routing.first ? routing.experts + 1 : key;
  const Integers order = sorted_order(keys);
  auto* indices = output_data<std::int32_t>(row_idx);
  Placement placement{{}, {}, Integers(routing.end - routing.first)};
  for (std::int64_t i = 0; i < std::ssize(order); ++i) {
    const std::int64_t expert = keys[order[i]] - routing.first;
    std::int64_t row = -1;
    if (expert < std::ssize(placement.sizes)) {
      const std::int64_t rank = placement.sizes[expert]++;
      if (!routing.capacity) row = i;
      if (routing.capacity && rank < *routing.capacity) row = expert * *routing.capacity + rank;
    }
    indices[scatter ? i : order[i]] = static_cast<std::int32_t>(scatter ? order[i] : row);
    if (row < 0 || row >= rows) continue;
    placement.tokens.push_back({row, order[i] / expert_idx.size(1)});
    placement.experts.push_back({row, expert});
  }
  return placement;
}

/// `out` starts as zeros.
void write_counts(const Integers& sizes, const Routing& routing, Counting counting,
                  std::int64_t* out) {
  if (counting == Counting::kSizes || (routing.capacity && counting == Counting::kEnds)) {
    std::ranges::copy(sizes, out);
  } else if (counting == Counting::kEnds) {
    std::partial_sum(sizes.begin(), sizes.end(), out);
  } else {
    for (std::int64_t i = 0; i < std::ssize(sizes); ++i) {
      if (sizes[i] == 0) continue;
      *out++ = routing.first + i;
      *out++ = sizes[i];
    }
  }
}

void write_expanded(const Tensor& x, const Tensor& scale, const Tensor& offset, QuantMode mode,
                    const Placement& placement, const Tensor& expanded, const Tensor& row_scales) {
  if (mode == QuantMode::kNone) {
    mix_rows_into(x, placement.tokens, expanded);
    if (scale.defined()) mix_rows_into(scale.unsqueeze(1), placement.tokens, row_scales);
  } else if (mode == QuantMode::kStatic) {
    mix_rows_into(to_int8(x.to(at::kFloat).mul(scale).add_(offset)), placement.tokens, expanded);
  } else {
    const bool widens = scale.defined() || !x.is_floating_point();
    const Tensor values =
        mixed(widens ? x.to(at::kFloat) : x, placement.tokens, row_scales.size(0));
    if (scale.defined()) {
      values.mul_(scale.size(0) == 1 ? scale : mixed(scale, placement.experts, values.size(0)));
    }
    encode_by_row_into(expanded, row_scales, values);
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> init_routing_v2(
    const Tensor& x, const Tensor& expert_idx, const OptionalTensor& maybe_scale,
    const OptionalTensor& maybe_offset, c10::SymInt active_num, std::int64_t expert_capacity,
    std::int64_t expert_num, std::int64_t drop_pad_mode, std::int64_t expert_tokens_num_type,
    bool expert_tokens_num_flag, std::int64_t quant_mode, c10::IntArrayRef active_expert_range,
    std::int64_t row_idx_type, std::optional<std::int64_t> x_dtype) {
  const Call check(kInitRouting, "x", x);
  const auto check_choice = [](const char* argument, std::int64_t value, std::int64_t most) {
    TORCH_CHECK(value >= 0 && value <= most, kInitRouting, ": ", argument, " must be from 0 to ",
                most, ", but got ", value);
  };
  check_choice("drop_pad_mode", drop_pad_mode, 1);
  check_choice("expert_tokens_num_type", expert_tokens_num_type, 2);
  check_choice("row_idx_type", row_idx_type, 1);
  TORCH_CHECK(row_idx_type == 0 || drop_pad_mode == 0, kInitRouting,
              ": row_idx_type must be 0 with drop_pad_mode 1, but got 1");
  TORCH_CHECK(active_num >= -1, kInitRouting, ": active_num must be at least -1, but got ",
              active_num);
  TORCH_CHECK_NOT_IMPLEMENTED(quant_mode >= -1 && quant_mode <= 1, kInitRouting, ": quant_mode ",
                              quant_mode, " is not implemented, only -1, 0 and 1");
  const auto mode = static_cast<QuantMode>(quant_mode);
  const auto named = x_dtype ? element_type(*x_dtype) : std::nullopt;
  const bool hifloat8 = named && named->code == Code::kHiFloat8 && mode == QuantMode::kNone;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !x_dtype || hifloat8 || (named && named->name == element_type(x.scalar_type()).name),
      kInitRouting, ": an x_dtype other than that of x, or hifloat8, is not implemented");
  if (hifloat8) {
    check.check_tensor("a hifloat8 x", x, {at::kByte});
  } else {
    check.check_tensor("x", x, {at::kHalf, at::kBFloat16, at::kFloat, at::kChar});
  }
  check.check_rank("x", x, 2, 2);
  check.check_needed("expert_idx", expert_idx);
  check.check_tensor("expert_idx", expert_idx, {at::kInt});
  check.check_shape("expert_idx", expert_idx, {{x.sym_size(0), top_k_of(expert_idx)}});
  const auto counting = static_cast<Counting>(expert_tokens_num_type);
  const Routing routing = checked_routing(expert_num, active_expert_range, drop_pad_mode,
                                          expert_capacity, counting, x.sym_size(0));
  const Tensor& scale = or_undefined(maybe_scale);
  const Tensor& offset = or_undefined(maybe_offset);
  check_routing_scales(check, x, scale, offset, mode, routing);

  const c10::SymInt choices = expert_idx.sym_numel();
  const c10::SymInt rows = routing.capacity ? expert_num * expert_capacity
                           : active_num > 0 ? active_num.min(choices)
                                            : choices;
  const c10::ScalarType dtype = mode == QuantMode::kNone ? x.scalar_type() : at::kChar;
  Tensor expanded = routing.capacity
                        ? new_output({expert_num, expert_capacity, x.sym_size(1)}, dtype, x)
                        : new_output({rows, x.sym_size(1)}, dtype, x);
  Tensor row_idx = new_output({choices}, at::kInt, x);
  Tensor counts = counting == Counting::kIndexedSizes
                      ? new_output({expert_num, 2}, at::kLong, x)
                      : new_output({routing.end - routing.first}, at::kLong, x);
  Tensor row_scales = new_output({rows}, at::kFloat, x);
  if (x.is_meta()) return {expanded, row_idx, counts, row_scales};

  if (mode != QuantMode::kNone && !x.is_floating_point()) {
    report_argument(kInitRouting, "the chip's result of quantising an int8 x has no meaning",
                    "Pass quant_mode=-1, or a float x.");
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  const Placement placement =
      place(expert_idx, routing, rows.expect_int(), row_idx_type == 1, row_idx);
  std::fill_n(output_data<std::int64_t>(counts), counts.numel(), 0);
  std::fill_n(output_data<float>(row_scales), row_scales.numel(), 0.0F);
  write_counts(placement.sizes, routing, counting, output_data<std::int64_t>(counts));
  if (expanded.numel() > 0) write_expanded(x, scale, offset, mode, placement, expanded, row_scales);

  // Padding is zeros, but the rows of experts that live elsewhere are left alone.
  const std::int64_t used = routing.capacity ? rows.expect_int() : std::ssize(placement.tokens);
  if (used < rows) mark_unwritten(expanded.slice(0, used));
  const bool has_scales =
      mode == QuantMode::kDynamic || (mode == QuantMode::kNone && scale.defined());
  float* scales = output_data<float>(row_scales);
  std::fill(scales + (has_scales ? used : 0), scales + row_scales.numel(),
            std::numeric_limits<float>::quiet_NaN());
  if (!expert_tokens_num_flag && x.size(0) > 0) mark_unwritten(counts);
  return {expanded, row_idx, counts, row_scales};
}

const Entries kEntries{
    {.name = "npu::npu_moe_init_routing_v2",
     .limits = "quant_mode above 1; an x_dtype other than that of x, or hifloat8"},
};

}  // namespace

// Counts of tokens are SymInt where upstream has int, so that one graph serves every batch.
TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
      "Tensor? offset=None, SymInt active_num=-1, int expert_capacity=-1, int expert_num=-1, "
      "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
      "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      on_any_device(TORCH_FN(init_routing_v2)));
}

}  // namespace foothill::npu::moe_routing
// NOLINTEND(performance-unnecessary-value-param)
