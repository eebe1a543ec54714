#include "aicore/vector.h"

#include <cstring>

#include "support/integers.h"

namespace foothill::aicore {
namespace {

using enum Element;
using enum Operation;

constexpr ElementSet kFloats{kFloat16, kFloat32};
constexpr ElementSet kNumbers = kFloats | ElementSet{kInt16, kInt32};
constexpr ElementSet kHalfWords{kInt16, kUInt16};
constexpr ElementSet kWords = kHalfWords | ElementSet{kInt32, kUInt32};
constexpr ElementSet kStorable = kWords | kFloats | ElementSet{kBFloat16};

struct Elementwise {
  const char* name;
  Operation operation;
  int sources;
  ElementSet types;  ///< On the A2 and A3 chips.
};

constexpr std::array kElementwise{
    Elementwise{"add", kAdd, 2, kNumbers},
    Elementwise{"sub", kSub, 2, kNumbers},
    Elementwise{"mul", kMul, 2, kNumbers},
    Elementwise{"div", kDiv, 2, kFloats},
    Elementwise{"max", kMax, 2, kNumbers},
    Elementwise{"min", kMin, 2, kNumbers},
    Elementwise{"add_relu", kAddRelu, 2, kFloats},
    Elementwise{"sub_relu", kSubRelu, 2, kFloats},
    Elementwise{"mul_add_dst", kMulAddDst, 2, kFloats},
    Elementwise{"fused_mul_add", kFusedMulAdd, 2, kFloats},
    Elementwise{"bitwise_and", kAnd, 2, kHalfWords},
    Elementwise{"bitwise_or", kOr, 2, kHalfWords},
    Elementwise{"adds", kAdd, 2, kNumbers},
    Elementwise{"muls", kMul, 2, kNumbers},
    Elementwise{"maxs", kMax, 2, kNumbers},
    Elementwise{"mins", kMin, 2, kNumbers},
    Elementwise{"axpy", kMulAddDst, 2, kFloats},
    Elementwise{"leaky_relu", kLeakyRelu, 2, kFloats},
    Elementwise{"shift_left", kShiftLeft, 2, kWords},
    Elementwise{"shift_right", kShiftRight, 2, kWords},
    Elementwise{"duplicate", kCopy, 1, kStorable},
    Elementwise{"copy", kCopy, 1, kStorable},
    Elementwise{"abs", kAbs, 1, kFloats},
    Elementwise{"relu", kRelu, 1, kFloats | ElementSet{kInt32}},
    Elementwise{"exp", kExp, 1, kFloats},
    Elementwise{"ln", kLn, 1, kFloats},
    Elementwise{"sqrt", kSqrt, 1, kFloats},
    Elementwise{"rsqrt", kRsqrt, 1, kFloats},
    Elementwise{"reciprocal", kReciprocal, 1, kFloats},
    Elementwise{"bitwise_not", kNot, 1, kHalfWords},
    Elementwise{"tanh", kTanh, 1, kFloats},
    Elementwise{"erf", kErf, 1, kFloats},
    Elementwise{"sigmoid", kSigmoid, 1, kFloats},
    Elementwise{"silu", kSilu, 1, kFloats},
    Elementwise{"gelu", kGelu, 1, kFloats},
};

const Elementwise& elementwise_named(std::string_view instruction) {
  for (const Elementwise& known : kElementwise) {
    if (known.name == instruction) return known;
  }
  refuse(instruction, {"no such instruction"});
}

bool is_950(const Core& core) { return core.launch().chip().generation == Generation::k950; }

/// The 950 also computes in bfloat16, and in every integer type of up to 32 bits.
ElementSet on_this_chip(const Core& core, ElementSet types) {
  if (!is_950(core)) return types;
  if (types.has(kFloat16)) types = types | ElementSet{kBFloat16};
  return types.has(kInt16) ? types | kWords | ElementSet{kInt8, kUInt8} : types;
}

ElementSet cast_targets(Element from) {
  switch (from) {
    case kInt8:
    case kUInt8:
      return {kFloat16};
    case kInt16:
      return kFloats;
    case kInt32:
      return kFloats | ElementSet{kInt16, kInt64};
    case kInt64:
      return {kInt32, kFloat32};
    case kFloat16:
      return {kInt8, kUInt8, kInt16, kInt32, kFloat32};
    case kBFloat16:
      return {kInt32, kFloat32};
    default:
      return kNumbers | ElementSet{kInt64, kBFloat16};
  }
}

}  // namespace

void elementwise(Core& core, std::string_view instruction, const Operand& dst, const Operand& a,
                 const std::optional<Operand>& b, const Extent& extent) {
  const Elementwise& kind = elementwise_named(instruction);
  core.issue(kind.name, Pipe::kV);
  core.require_range("the number of sources", b ? 2 : 1, kind.sources, kind.sources);
  core.require_type("dst", dst.tensor, on_this_chip(core, kind.types));
  const Element type = dst.tensor.type;
  if (kind.operation == kShiftLeft || kind.operation == kShiftRight) {
    const auto* places = b->scalar ? std::get_if<std::int64_t>(&*b->scalar) : nullptr;
    if (places == nullptr) core.refuse({"scalar must be an integer"});
    core.require_range("scalar", *places, 0, 8 * size_of(type));
  }
  const bool reads_dst = kind.operation == kMulAddDst || kind.operation == kFusedMulAdd;
  const Sweep sweep(core, extent, size_of(type));
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    const Bytes x = sweep.read(b && !b->scalar ? "src0" : "src", a, type, step);
    const Bytes y = b ? sweep.read("src1", *b, type, step) : Bytes();
    const Bytes z = reads_dst ? sweep.read("dst", dst, type, step) : Bytes();
    sweep.write(dst, step, compute(kind.operation, type, x, y, z));
  }
}

void cast(Core& core, const Operand& dst, const Operand& src, Rounding rounding,
          const Extent& extent) {
  core.issue("cast", Pipe::kV);
  const Element from = src.tensor.type;
  const Element to = dst.tensor.type;
  if (!is_950(core)) {
    core.require_type("src", src.tensor, kNumbers | ElementSet{kInt8, kUInt8, kInt64, kBFloat16});
    if (!cast_targets(from).has(to)) {
      core.refuse({"dst must be ", cast_targets(from).listed(), " when src is ", name(from),
                   ", but got ", name(to)});
    }
  }
  const Sweep sweep(core, extent, larger(size_of(from), size_of(to)));
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    sweep.write(dst, step, convert(sweep.read("src", src, from, step), from, to, rounding));
  }
}

void compare(Core& core, const Tensor& dst, const Operand& a, const Operand& b,
             Comparison comparison, const Extent& extent) {
  core.issue(b.scalar ? "compare_scalar" : "compare", Pipe::kV);
  const bool takes_int32 = comparison == Comparison::kEq || is_950(core);
  core.require_type("src0", a.tensor,
                    on_this_chip(core, takes_int32 ? kFloats | ElementSet{kInt32} : kFloats));
  core.require_type("dst", dst, {kInt8, kUInt8});
  check_vector_operand(core, "dst", dst);
  const Element type = a.tensor.type;
  const Sweep sweep(core, extent, size_of(type));
  if (sweep.is_counted() && extent.count % sweep.width() != 0) {
    core.report(Fault::kMisaligned, {"needs a count that is a multiple of ", sweep.width(),
                                     ", but got ", extent.count});
  }
  const std::vector<std::int64_t> lanes = sweep.listed_lanes();
  const std::int64_t size = ceil_div(sweep.is_counted() ? extent.count : sweep.width(), 8);
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    const Bytes x = sweep.read("src0", a, type, step);
    const auto holds = compare_values(comparison, type, x, sweep.read("src1", b, type, step));
    Bytes bits(size);
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      if (holds[i]) bits[lanes[i] / 8] |= std::byte{1} << lanes[i] % 8;
    }
    Footprint place;
    place.add(step * size, size);
    core.write("dst", dst, place, std::move(bits));
  }
}

void select(Core& core, const Operand& dst, const Tensor& bits, const Operand& a, const Operand& b,
            bool same_bits, const Extent& extent) {
  core.issue("select", Pipe::kV);
  core.require_type("dst", dst.tensor, is_950(core) ? kStorable : kFloats);
  core.require_type("sel_mask", bits, {kUInt8, kUInt16, kUInt32, kUInt64});
  check_vector_operand(core, "sel_mask", bits);
  const Element type = dst.tensor.type;
  const std::int64_t size = size_of(type);
  const Sweep sweep(core, extent, size);
  const std::vector<std::int64_t> lanes = sweep.listed_lanes();
  const std::int64_t period =
      same_bits ? smaller(sweep.lanes().end(), sweep.width()) : sweep.lanes().end();
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    Footprint place;
    place.add(same_bits ? 0 : step * sweep.width() / 8, ceil_div(period, 8));
    const Bytes choices = core.read("sel_mask", bits, place);
    const Bytes x = sweep.read("src0", a, type, step);
    Bytes out = sweep.read("src1", b, type, step);
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      const std::int64_t bit = lanes[i] % period;
      if ((std::to_integer<int>(choices[bit / 8]) >> bit % 8 & 1) == 0) continue;
      std::memcpy(&out[i * size], &x[i * size], size);
    }
    sweep.write(dst, step, std::move(out));
  }
}

void broadcast_blocks(Core& core, const Operand& dst, const Tensor& src, std::int64_t repeats) {
  core.issue("brcb", Pipe::kV);
  core.require_type("dst", dst.tensor, kStorable);
  core.require_type("src", src, {dst.tensor.type});
  check_vector_operand(core, "src", src);
  const std::int64_t size = size_of(src.type);
  constexpr std::int64_t kBlocks = kRepeatBytes / kBlockBytes;
  const Sweep sweep(core, {kRepeatBytes / size, repeats, std::nullopt}, size);
  const Bytes values = core.read("src", src, Footprint(repeats * kBlocks * size));
  for (std::int64_t step = 0; step < sweep.steps(); ++step) {
    Bytes out(kRepeatBytes);
    for (std::int64_t at = 0; at < kRepeatBytes; at += size) {
      std::memcpy(&out[at], &values[(step * kBlocks + at / kBlockBytes) * size], size);
    }
    sweep.write(dst, step, std::move(out));
  }
}

void count_up(Core& core, const Tensor& dst, Scalar first, std::int64_t count) {
  core.issue("create_vec_index", Pipe::kV);
  core.require_type("dst", dst, kNumbers);
  const Sweep sweep(core, {count, std::nullopt, std::nullopt}, size_of(dst.type));
  const Bytes steps = convert(from_integers(sweep.listed_lanes(), kInt32), kInt32, dst.type, {});
  sweep.write({dst}, 0, compute(kAdd, dst.type, encode(first, dst.type, count), steps));
}

}  // namespace foothill::aicore
