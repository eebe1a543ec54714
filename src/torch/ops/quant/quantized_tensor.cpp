#include "torch/ops/quant/quantized_tensor.h"

#include "kernels/table.h"
#include "torch/ops/core/tier.h"
#include "torch/torch_version.h"

namespace foothill::npu {
namespace {

/// The types that have a Code, by upstream's number for them.
constexpr auto kCodedTypes = std::to_array<std::pair<std::int64_t, ElementType>>({
    {258, {"int8", at::kChar, Code::kInt8}},
    {259, {"int32", at::kInt, Code::kInt32}},
    {260, {"uint8", at::kByte, Code::kUInt8}},
    {285, {"int4", at::kByte, Code::kInt4}},
    {290, {"hifloat8", at::kByte, Code::kHiFloat8}},
    {291, {"float8_e5m2", at::kFloat8_e5m2, Code::kE5M2}},
    {292, {"float8_e4m3fn", at::kFloat8_e4m3fn, Code::kE4M3}},
    {293, {"float8_e8m0fnu", at::kFloat8_e8m0fnu, Code::kE8M0}},
    {296, {"float4_e2m1fn_x2", at::kByte, Code::kE2M1}},
    {297, {"float4_e1m2fn_x2", at::kByte, Code::kE1M2}},
});

constexpr std::initializer_list<std::pair<std::int64_t, c10::ScalarType>> kPlainTypes{
    {256, at::kFloat},        {257, at::kHalf},          {262, at::kShort},
    {263, at::kUInt16},       {264, at::kUInt32},        {265, at::kLong},
    {266, at::kUInt64},       {267, at::kDouble},        {268, at::kBool},
    {272, at::kComplexFloat}, {273, at::kComplexDouble}, {283, at::kBFloat16},
    {289, at::kComplexHalf}};

template <class T>
[[noreturn]] void refuse_dtype(const Call& call, const char* argument, std::int64_t dtype,
                               std::initializer_list<T> allowed) {
  std::string names;
  for (const T& item : allowed) {
    if (&item != allowed.begin()) names += &item + 1 == allowed.end() ? " or " : ", ";
    names += element_type(item).name;
  }
  const auto type = element_type(dtype);
  call.fail(argument, " must be ", names, ", but got ",
            type ? std::string(type->name) : std::to_string(dtype));
}

}  // namespace

ElementType element_type(Code code) {
  return std::ranges::find(kCodedTypes, code, [](auto& row) { return *row.second.code; })->second;
}

ElementType element_type(c10::ScalarType dtype) {
  if (dtype == at::kQUInt4x2) return element_type(Code::kInt4);
  if (dtype == kFloat4x2) return element_type(Code::kE2M1);
  for (const auto& [number, type] : kCodedTypes) {
    if (type.carrier == dtype) return type;
  }
  return {dtype_name(dtype), dtype, {}};
}

std::optional<ElementType> element_type(std::int64_t dtype) {
  if (dtype >= 0 && dtype < static_cast<std::int64_t>(c10::ScalarType::Undefined)) {
    return element_type(static_cast<c10::ScalarType>(dtype));
  }
  for (const auto& [number, type] : kCodedTypes) {
    if (number == dtype) return type;
  }
  for (const auto& [number, plain] : kPlainTypes) {
    if (number == dtype) return element_type(plain);
  }
  return std::nullopt;
}

Code checked_code(const Call& call, const char* argument, std::int64_t dtype,
                  std::initializer_list<Code> allowed) {
  const auto type = element_type(dtype);
  if (!type || !type->code || std::ranges::count(allowed, *type->code) == 0) {
    refuse_dtype(call, argument, dtype, allowed);
  }
  if (!is_integer(*type->code)) call.require_chip(Chips::kOnly950, type->name);
  return *type->code;
}

c10::ScalarType checked_dtype(const Call& call, const char* argument, std::int64_t dtype,
                              Dtypes allowed) {
  const auto type = element_type(dtype);
  if (!type || std::ranges::count(allowed, type->carrier) == 0) {
    refuse_dtype(call, argument, dtype, allowed);
  }
  return type->carrier;
}

c10::ScalarType dtype_or(const Call& call, const char* name, c10::ScalarType usual,
                         Dtypes allowed) {
  return checked_dtype(call, name, call.integer_or(name, static_cast<int>(usual)), allowed);
}

Tensor nonempty(const Call& call, Name name, Dtypes dtypes, std::int64_t min_rank,
                std::int64_t max_rank) {
  Tensor tensor = call.tensor(name, dtypes, min_rank, max_rank);
  call.check_not_empty(name.text, tensor);
  return tensor;
}

float checked_largest(const Call& call, Code code) {
  const double largest = call.real("dst_type_max");
  if (largest == 0) return traits(code).largest;
  call.require(code == Code::kHiFloat8 && largest > 0 && largest <= traits(code).largest,
               "dst_type_max must be 0, or for hifloat8 at most 32768, but got ", largest, " for ",
               element_type(code).name);
  return static_cast<float>(largest);
}

Tensor new_codes(const Call& call, const Tensor& x, Code code) {
  if (traits(code).bits != 4) return call.empty(x.sym_sizes(), element_type(code).carrier);
  const bool int4 = code == Code::kInt4;
  const std::int64_t packed = int4 ? 8 : 2;
  call.require(x.dim() > 0 && x.sym_size(-1) % packed == 0,
               int4 ? "Input shape last dim must be divded by 8 when int4 quantization"
                    : "The last dim input shape must be divisible by 2 for a four-bit type",
               ", but got shape ", x.sym_sizes());
  return call.empty(replace_last(x, 1, {x.sym_size(-1) / packed}), int4 ? at::kInt : at::kByte);
}

Tensor to_int8(const Tensor& x) { return x.round().clamp_(-128, 127).nan_to_num_().to(at::kChar); }

std::vector<float> floats_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const Tensor dense = tensor.contiguous();
  const KernelTable& table = kernel_table(current_isa());
  std::vector<float> values(dense.numel());
  if (const auto code = element_type(dense.scalar_type()).code) {
    table.quantize.decode(dense.const_data_ptr(), *code, dense.numel(), values.data());
  } else {
    table.convert(dense.const_data_ptr(), kernel_dtype(dense.scalar_type()), values.data(),
                  DType::kFloat32, dense.numel());
  }
  return values;
}

c10::SymDimVector mx_scale_shape(c10::SymIntArrayRef shape, std::int64_t axis, std::int64_t block) {
  c10::SymDimVector pairs(shape);
  pairs[axis] = count_blocks(pairs[axis], 2 * block);
  pairs.emplace_back(2);
  return pairs;
}

Tensor unpaired_scales(const Tensor& scales, std::int64_t axis) {
  const Tensor bytes = scales.view(at::kByte).movedim(-1, axis + 1);
  return bytes.flatten(axis, axis + 1).contiguous().view(at::kFloat8_e8m0fnu);
}

}  // namespace foothill::npu
