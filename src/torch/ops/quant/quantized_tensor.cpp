#include "torch/ops/quant/quantized_tensor.h"

#include <algorithm>
#include <array>

#include "kernels/table.h"
#include "torch/ops/core/tier.h"

namespace foothill::npu {
namespace {

struct AclType {
  std::int64_t number;
  ElementType type;
};

constexpr std::array kAclTypes{
    AclType{256, {"float32", at::kFloat, {}}},
    AclType{257, {"float16", at::kHalf, {}}},
    AclType{258, {"int8", at::kChar, Code::kInt8}},
    AclType{259, {"int32", at::kInt, Code::kInt32}},
    AclType{260, {"uint8", at::kByte, Code::kUInt8}},
    AclType{262, {"int16", at::kShort, {}}},
    AclType{263, {"uint16", at::kUInt16, {}}},
    AclType{264, {"uint32", at::kUInt32, {}}},
    AclType{265, {"int64", at::kLong, {}}},
    AclType{266, {"uint64", at::kUInt64, {}}},
    AclType{267, {"float64", at::kDouble, {}}},
    AclType{268, {"bool", at::kBool, {}}},
    AclType{272, {"complex64", at::kComplexFloat, {}}},
    AclType{273, {"complex128", at::kComplexDouble, {}}},
    AclType{283, {"bfloat16", at::kBFloat16, {}}},
    AclType{285, {"int4", at::kByte, Code::kInt4}},
    AclType{289, {"complex32", at::kComplexHalf, {}}},
    AclType{290, {"hifloat8", at::kByte, Code::kHiFloat8}},
    AclType{291, {"float8_e5m2", at::kFloat8_e5m2, Code::kE5M2}},
    AclType{292, {"float8_e4m3fn", at::kFloat8_e4m3fn, Code::kE4M3}},
    AclType{293, {"float8_e8m0fnu", at::kFloat8_e8m0fnu, Code::kE8M0}},
    AclType{296, {"float4_e2m1fn_x2", at::kByte, Code::kE2M1}},
    AclType{297, {"float4_e1m2fn_x2", at::kByte, Code::kE1M2}},
};

template <class Predicate>
std::optional<ElementType> find_acl_type(Predicate predicate) {
  const auto found = std::ranges::find_if(kAclTypes, predicate);
  return found == kAclTypes.end() ? std::nullopt : std::optional(found->type);
}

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
  return *find_acl_type([&](const AclType& row) { return row.type.code == code; });
}

ElementType element_type(c10::ScalarType dtype) {
  if (dtype == at::kQUInt4x2) return element_type(Code::kInt4);
  if (dtype == at::kFloat4_e2m1fn_x2) return element_type(Code::kE2M1);
  return find_acl_type([&](const AclType& row) { return row.type.carrier == dtype; })
      .value_or(ElementType{dtype_name(dtype), dtype, {}});
}

std::optional<ElementType> element_type(std::int64_t dtype) {
  if (dtype >= 0 && dtype < static_cast<std::int64_t>(c10::ScalarType::Undefined)) {
    return element_type(static_cast<c10::ScalarType>(dtype));
  }
  return find_acl_type([&](const AclType& row) { return row.number == dtype; });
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
                              std::initializer_list<c10::ScalarType> allowed) {
  const auto type = element_type(dtype);
  if (!type || std::ranges::count(allowed, type->carrier) == 0) {
    refuse_dtype(call, argument, dtype, allowed);
  }
  return type->carrier;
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
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() /= packed;
  return call.empty(shape, int4 ? at::kInt : at::kByte);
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
  pairs[axis] = (pairs[axis] + (2 * block - 1)) / (2 * block);
  pairs.emplace_back(2);
  return pairs;
}

Tensor unpaired_scales(const Tensor& scales, std::int64_t axis) {
  const Tensor bytes = scales.view(at::kByte).movedim(-1, axis + 1);
  return bytes.flatten(axis, axis + 1).contiguous().view(at::kFloat8_e8m0fnu);
}

}  // namespace foothill::npu
