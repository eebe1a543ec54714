// Upstream's own spellings of ordinary operators: layers, rearrangements and selections.

#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>

#include <algorithm>
#include <tuple>

#include "torch/ops/core/bits.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/operator.h"

namespace foothill::npu::basics {
namespace {

constexpr Dtypes kNoBFloat16 = {at::kFloat, at::kHalf};
/// For arguments that make a result larger.
constexpr std::int64_t kMostSize = 1 << 30;
/// For positions, so that two can be added.
constexpr std::int64_t kMostIndex = std::int64_t{1} << 40;
constexpr std::int64_t kMostRank = 8;

// Layers.

Results linear(const Call& call) {
  const Tensor input =
      call.tensor("input", {at::kFloat, at::kHalf, at::kBFloat16, at::kInt, at::kChar}, 2);
  call.implemented(input.is_floating_point(), "an integer input");
  const Tensor weight = call.tensor("weight", {input.scalar_type()}, 2);
  call.shaped("weight", {}, {{weight.sym_size(0), input.sym_size(1)}});
  const Tensor bias = call.shaped("bias", {input.scalar_type()}, {{weight.sym_size(0)}});
  return {bias.defined() ? bias.addmm(input, weight.t()) : input.mm(weight.t())};
}

Results batch_matmul(const Call& call) {
  const Tensor self = call.tensor("self", {at::kFloat, at::kHalf, at::kInt});
  const Tensor mat2 = call.tensor("mat2", {self.scalar_type()});
  call.tensor("self", {}, 2, kMostRank);
  call.tensor("mat2", {}, 2, kMostRank);
  call.require<c10::NotImplementedError>(!call.given("output_sizes"),
                                         "output_sizes is not implemented, and must be []");
  call.require(self.sym_size(-1) == mat2.sym_size(-2), "mat2 must have a row for each ",
               "column of self, but got ", self.sym_sizes(), " and ", mat2.sym_sizes());
  return {self.matmul(mat2).contiguous()};
}

template <std::int64_t kAxes>
Results convolution(const Call& call) {
  const Tensor input = call.tensor("input", kFloats, kAxes + 2);
  const auto per_axis = [&](const char* name, std::int64_t least) {
    Integers values = call.integers(name, least, kMostSize);
    TORCH_CHECK(std::ssize(values) >= kAxes, call.op(), ": ", name, " must have ", kAxes,
                " values, but got ", c10::IntArrayRef(values));
    if (call.has_values() && std::ssize(values) > kAxes &&
        std::ranges::count(values, values[0]) != std::ssize(values)) {
      report_argument(call.op(),
                      c10::str("the chip reads only the first ", kAxes, " values of ", name),
                      "Pass one value for each spatial dimension.");
    }
    values.resize(kAxes);
    return values;
  };
  const Tensor weight = call.tensor("weight", {input.scalar_type()}, kAxes + 2);
  const Results made =
      invoke("aten::convolution",
             {input, weight, call.shaped("bias", {input.scalar_type()}, {{weight.sym_size(0)}}),
              per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1),
              /*transposed=*/false, Integers(kAxes, 0), call.integer("groups", 1, kMostSize)});
  return {made[0].toTensor().contiguous()};
}

Results silu(const Call& call) { return {at::silu(call.tensor("self", kNoBFloat16).contiguous())}; }

Results silu_in_place(const Call& call) {
  Tensor self = call.tensor("self", kNoBFloat16);
  at::silu_(self);
  return {};
}

Results mish(const Call& call) { return {at::mish(call.tensor("self", kNoBFloat16).contiguous())}; }

Results layer_norm(const Call& call) {
  const Tensor input = call.tensor("input", kFloats);
  const Integers sizes = call.integers("normalized_shape", 0);
  const c10::SymIntArrayRef shape = c10::fromIntArrayRefKnownNonNegative(sizes);
  const std::int64_t outer = input.dim() - std::ssize(sizes);
  call.require(!sizes.empty() && outer >= 0 && input.sym_sizes().slice(outer) == shape,
               "normalized_shape must be the last sizes of input, ", input.sym_sizes(),
               ", but got ", shape);
  const auto parameter = [&](const char* name) {
    const Tensor given = call.shaped(name, kFloats, {shape});
    return given.defined() ? given.to(at::kFloat) : given;
  };
  const Results made =
      invoke("aten::layer_norm", {input.to(at::kFloat).contiguous(), sizes, parameter("weight"),
                                  parameter("bias"), call.real("eps")});
  return {made[0].toTensor().to(input.scalar_type())};
}

const Operators kLayers{
    {.schema = "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
     .run = linear,
     .gradient = Autodiff{},
     .tuned = true,
     .limits = "integer inputs"},
    {.schema = "npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor",
     .run = batch_matmul,
     .gradient = Autodiff{},
     .tuned = true,
     .limits = "output_sizes other than []"},
    {.schema = "npu_conv2d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
               "int[] dilation, int groups) -> Tensor",
     .run = convolution<2>,
     .gradient = Autodiff{}},
    {.schema = "npu_conv3d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
               "int[] dilation, int groups) -> Tensor",
     .run = convolution<3>,
     .gradient = Autodiff{}},
    {.schema = "npu_silu(Tensor self) -> Tensor", .run = silu, .gradient = Autodiff{}},
    {.schema = "npu_silu_(Tensor(a!) self) -> Tensor(a!)",
     .run = silu_in_place,
     .gradient = Autodiff{}},
    {.schema = "npu_mish(Tensor self) -> Tensor", .run = mish, .gradient = Autodiff{}},
    {.schema = "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, "
               "Tensor? bias=None, float eps=1e-05) -> Tensor",
     .run = layer_norm},
};

// Rearrangements.

Tensor permuted(const Call& call, const Tensor& tensor) {
  const Integers order = call.integers("perm", -tensor.dim(), tensor.dim() - 1);
  std::vector<bool> seen(tensor.dim());
  for (const std::int64_t axis : order) seen[(axis + tensor.dim()) % tensor.dim()] = true;
  TORCH_CHECK(order.size() == seen.size() && std::ranges::count(seen, false) == 0, call.op(),
              ": perm must name each of ", tensor.dim(), " dimensions once, but got ",
              c10::IntArrayRef(order));
  return tensor.permute(order);
}

Tensor reshaped(const Call& call, const Tensor& tensor) {
  return tensor.reshape(call.integers("shape", -1));
}

Results transpose(const Call& call) { return {dense_copy(permuted(call, call.tensor("self")))}; }

Results reshape(const Call& call) { return {dense_copy(reshaped(call, call.tensor("self")))}; }

Results confusion_transpose(const Call& call) {
  const Tensor self = call.tensor("self");
  return {dense_copy(call.flag("transpose_first") ? reshaped(call, permuted(call, self))
                                                  : permuted(call, reshaped(call, self)))};
}

Results broadcast(const Call& call) {
  return {dense_copy(call.tensor("self").expand(call.integers("size", 0, kMostSize)))};
}

/// Paddings are pairs that start from the first dimension, and those left out are 0.
Results pad(const Call& call) {
  const Tensor input = call.tensor("input");
  Integers paddings = call.integers("paddings", 0, kMostSize);
  call.require(std::ssize(paddings) <= 2 * input.dim(), "paddings must have at most ",
               2 * input.dim(), " values, but got ", paddings.size());
  paddings.resize(2 * input.dim());
  c10::SymDimVector shape;
  for (std::int64_t axis = 0; axis < input.dim(); ++axis) {
    shape.push_back(input.sym_size(axis) + paddings[2 * axis] + paddings[2 * axis + 1]);
  }
  const Tensor padded = call.zeros(shape, input.scalar_type());
  Tensor inside = padded;
  for (std::int64_t axis = 0; axis < input.dim(); ++axis) {
    inside = inside.narrow_symint(axis, paddings[2 * axis], input.sym_size(axis));
  }
  inside.copy_(input);
  return {padded};
}

Results copy_memory(const Call& call) {
  const Tensor self = call.tensor("self");
  self.copy_(call.shaped("src", {self.scalar_type()}, {self.sym_sizes()}));
  return {};
}

Results pack_signs(const Call& call) {
  const Tensor bytes = pack_bits(call.tensor("self", kNoBFloat16, 1).ge(0));
  const std::int64_t rows = call.integer("size", 1);
  TORCH_CHECK(bytes.sym_numel() % rows == 0, call.op(), ": size must divide the ",
              bytes.sym_numel(), " packed bytes, but got ", rows);
  return {bytes.view_symint({rows, bytes.sym_numel() / rows})};
}

Results unpack_signs(const Call& call) {
  const Tensor bytes = call.tensor("input", {at::kByte}, 1);
  const c10::SymInt count = bytes.sym_numel() * 8;
  const std::int64_t rows = call.integer("size", 1);
  call.require(count % rows == 0, "size must divide the ", count, " bits, but got ", rows);
  const auto dtype =
      static_cast<c10::ScalarType>(call.integer("dtype", 0, c10::NumScalarTypes - 1));
  call.require(dtype == at::kFloat || dtype == at::kHalf,
               "dtype must be float32 or float16, but got ", dtype_name(dtype));
  return {unpack_bits(bytes, count).view_symint({rows, count / rows}).to(dtype).mul(2).sub(1)};
}

/// A hint for the chip's cache, which changes no value.
Results prefetch(const Call& call) {
  const Tensor self = call.tensor("self");
  call.tensor("dependency");
  call.integer("max_size", 1);
  const std::int64_t offset = call.integer("offset", 0);
  const c10::SymInt size = self.sym_numel() * self.element_size();
  call.require(offset < size, "offset must be less than the ", size, " bytes of self, but got ",
               offset);
  return {};
}

const Operators kRearrangements{
    // require_contiguous only spares upstream a copy.
    {.schema = "npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor",
     .run = transpose},
    {.schema = "npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor",
     .run = reshape,
     .lacks = "can_refresh"},
    {.schema = "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, "
               "bool transpose_first) -> Tensor",
     .run = confusion_transpose,
     .gradient = Autodiff{}},
    {.schema = "npu_broadcast(Tensor self, int[] size) -> Tensor", .run = broadcast},
    {.schema = "npu_pad(Tensor input, int[] paddings) -> Tensor", .run = pad},
    {.schema = "npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
     .run = prefetch},
    {.schema = "copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
     .run = copy_memory},
    {.schema = "npu_sign_bits_pack(Tensor self, int size) -> Tensor", .run = pack_signs},
    {.schema = "npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor",
     .run = unpack_signs},
};

// Selections.

Results slice(const Call& call) {
  Tensor part = call.tensor("self");
  const Integers offsets = call.integers("offsets", 0, kMostIndex);
  const Integers sizes = call.integers("size", 0, kMostIndex);
  call.require(std::ssize(offsets) == part.dim() && sizes.size() == offsets.size(),
               "offsets and size must have ", part.dim(), " values, but got ", offsets.size(),
               " and ", sizes.size());
  for (std::int64_t axis = 0; axis < part.dim(); ++axis) {
    TORCH_CHECK(part.sym_size(axis) >= offsets[axis] + sizes[axis], call.op(), ": offsets + size ",
                "must be at most ", part.sym_size(axis), " in dimension ", axis, ", but got ",
                offsets[axis] + sizes[axis]);
    part = part.narrow(axis, offsets[axis], sizes[axis]);
  }
  return {dense_copy(part)};
}

/// Python's `tensor[begin:end:step]` along one axis, where the step may be negative.
Tensor stepped(const Tensor& tensor, std::int64_t axis, std::optional<std::int64_t> begin,
               std::optional<std::int64_t> end, std::int64_t step) {
  // Longer steps select the same, and would overflow the strides.
  const std::int64_t length = std::min(std::abs(step), kMostSize);
  const auto bounded = [](std::optional<std::int64_t> index, bool mirror) {
    if (!index) return index;
    const std::int64_t near = std::clamp(*index, -kMostIndex, kMostIndex);
    return std::optional(mirror ? -1 - near : near);
  };
  const bool mirror = step < 0;
  return (mirror ? tensor.flip(axis) : tensor)
      .slice(axis, bounded(begin, mirror), bounded(end, mirror), length);
}

/// TensorFlow's strided slice: bit i of each mask changes what position i of the lists means.
Results strided_slice(const Call& call) {
  Tensor part = call.tensor("self");
  const Integers begin = call.integers("begin");
  const Integers end = call.integers("end");
  const Integers steps = call.integers("strides");
  const std::int64_t count = std::ssize(begin);
  call.require(count <= 2 * kMostRank && std::ssize(end) == count && std::ssize(steps) == count,
               "begin, end and strides must have one length of at most ", 2 * kMostRank,
               ", but got ", count, ", ", end.size(), " and ", steps.size());
  const auto has = [&](const char* mask, std::int64_t i) {
    return (call.integer(mask, 0) >> i & 1) != 0;
  };
  std::int64_t ellipses = 0;
  std::int64_t unnamed = part.dim();
  for (std::int64_t i = 0; i < count; ++i) {
    if (has("ellipsis_mask", i)) {
      ++ellipses;
    } else if (!has("new_axis_mask", i)) {
      --unnamed;
    }
  }
  call.require(ellipses <= 1, "ellipsis_mask may set one bit, but sets ", ellipses);
  call.require(unnamed >= 0, "begin indexes ", part.dim() - unnamed, " dimensions, but self has ",
               part.dim());

  for (std::int64_t i = 0, axis = 0; i < count; ++i) {
    call.require(steps[i] != 0, "strides must not be 0, but is at position ", i);
    if (has("ellipsis_mask", i)) {
      axis += unnamed;
    } else if (has("new_axis_mask", i)) {
      part = part.unsqueeze(axis++);
    } else if (has("shrink_axis_mask", i)) {
      const c10::SymInt size = part.sym_size(axis);
      TORCH_CHECK(steps[i] > 0 && size > begin[i] && size >= -begin[i], call.op(), ": a shrunk ",
                  "axis of size ", size, " needs begin inside it and a positive stride, but got ",
                  begin[i], " and ", steps[i]);
      part = part.select(axis, begin[i]);
    } else {
      part = stepped(part, axis++, has("begin_mask", i) ? std::nullopt : std::optional(begin[i]),
                     has("end_mask", i) ? std::nullopt : std::optional(end[i]), steps[i]);
    }
  }
  call.check_rank("the result", part, 0, kMostRank);
  return {dense_copy(part)};
}

template <bool kLargest>
Results extreme(const Call& call) {
  const Tensor self = call.tensor("self");
  const std::int64_t axis = call.axis("dim", std::max<std::int64_t>(self.dim(), 1));
  const bool keep = call.flag("keepdim");
  const auto [values, indices] = kLargest ? self.max(axis, keep) : self.min(axis, keep);
  return {values.contiguous(), indices.to(at::kInt).contiguous()};
}

Results sorted_values(const Call& call) {
  const Tensor self = call.tensor("self").contiguous();
  const std::int64_t axis = call.axis("dim", std::max<std::int64_t>(self.dim(), 1));
  return {std::get<0>(self.sort(axis, call.flag("descending")))};
}

/// A class outside the depth has no position, so its whole row is off.
Results one_hot(const Call& call) {
  const Tensor classes = call.tensor("self").to(at::kInt).contiguous();
  const std::int64_t axis = call.axis("num_classes", classes.dim() + 1);
  call.require<c10::NotImplementedError>(axis == classes.dim(), "num_classes is the new axis, ",
                                         "and only the last is implemented, but got ", axis);
  const Tensor hot = classes.unsqueeze(-1).eq(call.arange(call.integer("depth", 1, kMostSize)));
  return {call.empty(hot.sym_sizes(), at::kFloat)
              .fill_(call.real("off_value"))
              .masked_fill_(hot, call.real("on_value"))};
}

const Operators kSelections{
    {.schema = "npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor", .run = slice},
    {.schema = "npu_indexing(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, "
               "int end_mask=0, int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0) "
               "-> Tensor",
     .run = strided_slice},
    {.schema =
         "npu_max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
     .run = extreme<true>,
     .gradient = Autodiff{}},
    {.schema =
         "npu_min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
     .run = extreme<false>,
     .gradient = Autodiff{}},
    {.schema = "npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor",
     .run = sorted_values},
    {.schema = "npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1, "
               "Scalar off_value=0) -> Tensor",
     .run = one_hot,
     .limits = "a new axis other than the last"},
};

}  // namespace
}  // namespace foothill::npu::basics
