// A checkpoint holds a storage's elements in their logical order, here as on a chip. The format
// travels in the tensor's metadata, whose keys carry the data because its values are booleans.

#include "torch/device/memory/serialization.h"

#include <c10/util/DimVector.h>
#include <c10/util/strides.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "torch/device/memory/format.h"
#include "torch/device/runtime/runtime.h"

namespace foothill::npu {
namespace serialization {
namespace {

using Metadata = std::unordered_map<std::string, bool>;

constexpr std::string_view kFormatKey = "npu_format_/";
constexpr std::size_t kAnyRank = std::numeric_limits<std::size_t>::max();

struct SavedFormat {
  Format format;
  std::string_view name;
  std::string_view origin;
  /// The ranks that a chip can give the format to.
  std::size_t least_rank;
  std::size_t most_rank;
};

constexpr std::array kSavedFormats{
    SavedFormat{Format::kNd, "ND", "ND", 0, kAnyRank},
    SavedFormat{Format::kNchw, "NCHW", "NCHW", 0, 4},
    SavedFormat{Format::kNhwc, "NHWC", "NHWC", 4, 4},
    SavedFormat{Format::kNc1hwc0, "NC1HWC0", "NCHW", 0, 4},
    SavedFormat{Format::kFractalZ, "FRACTAL_Z", "NCHW", 0, 4},
    SavedFormat{Format::kNcdhw, "NCDHW", "NCDHW", 5, 5},
    SavedFormat{Format::kNdhwc, "NDHWC", "NCDHW", 5, 5},
    SavedFormat{Format::kNdc1hwc0, "NDC1HWC0", "NCDHW", 5, 5},
    SavedFormat{Format::kFractalZ3d, "FRACTAL_Z_3D", "NCDHW", 5, 5},
    SavedFormat{Format::kFractalNz, "FRACTAL_NZ", "ND", 2, kAnyRank},
    SavedFormat{Format::kFractalNzC016, "FRACTAL_NZ_C0_16", "ND", 2, kAnyRank},
    SavedFormat{Format::kFractalNzC032, "FRACTAL_NZ_C0_32", "ND", 2, kAnyRank},
    SavedFormat{Format::kFractalNzC02, "FRACTAL_NZ_C0_2", "ND", 2, kAnyRank},
    SavedFormat{Format::kFractalNzC04, "FRACTAL_NZ_C0_4", "ND", 2, kAnyRank},
    SavedFormat{Format::kFractalNzC08, "FRACTAL_NZ_C0_8", "ND", 2, kAnyRank},
};

/// False for a fake tensor, and for a storage that was resized to nothing.
bool has_npu_bytes(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().device_type() == kNpu &&
         tensor.storage().nbytes() != 0;
}

/// A row-major shape of all `count` elements of a storage, read off the strides of one view.
c10::DimVector shape_behind(const at::Tensor& view, std::int64_t count) {
  if (view.numel() == count && view.is_contiguous()) return c10::DimVector(view.sizes());
  c10::DimVector strides(view.strides());
  std::ranges::sort(strides, std::greater());
  c10::DimVector shape;
  for (const std::int64_t stride : strides) {
    if (stride <= 1 || stride >= count || count % stride != 0) continue;
    shape.push_back(count / stride);
    count = stride;
  }
  shape.push_back(count);
  return shape;
}

/// The shape that a chip is to tile when it loads the storage. Any that covers the storage gives
/// the same values.
c10::DimVector base_shape(const at::Tensor& tensor, const SavedFormat& saved) {
  const auto count = static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  const bool has_base = tensor.is_view() && tensor._base().layout() == c10::kStrided &&
                        !tensor._base().is_nested() && tensor._base().numel() == count;
  c10::DimVector shape = shape_behind(has_base ? at::Tensor(tensor._base()) : tensor, count);
  while (shape.size() < saved.least_rank) shape.insert(shape.begin(), 1);
  while (shape.size() > saved.most_rank) {
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  return shape;
}

std::string listed(std::string key, c10::IntArrayRef numbers) {
  for (const std::int64_t number : numbers) key.append(std::to_string(number)).append("/");
  return key;
}

void describe(const at::Tensor& tensor, Metadata& metadata) {
  if (!has_npu_bytes(tensor)) return;
  const SavedFormat& saved =
      *std::ranges::find(kSavedFormats, format_of(tensor), &SavedFormat::format);
  // A chip takes missing sizes for those of a scalar, so the format never goes without them.
  const c10::DimVector shape = base_shape(tensor, saved);
  metadata[listed("base_sizes_/", shape)] = true;
  metadata[listed("base_strides_/", c10::contiguous_strides(shape))] = true;
  metadata[listed("storage_sizes_/", shape)] = true;
  metadata[std::string("origin_format_/").append(saved.origin)] = true;
  metadata[std::string(kFormatKey).append(saved.name)] = true;
}

void restore(const at::Tensor& tensor, Metadata& metadata) {
  if (!has_npu_bytes(tensor)) return;
  for (const auto& entry : metadata) {
    if (!entry.first.starts_with(kFormatKey)) continue;
    const std::string_view name = std::string_view(entry.first).substr(kFormatKey.size());
    const auto* saved = std::ranges::find(kSavedFormats, name, &SavedFormat::name);
    TORCH_CHECK(saved != kSavedFormats.end(), "torch.load: a tensor's format must be one such as ",
                "ND or FRACTAL_NZ, but the file has '", name, "'. map_location='cpu' ignores it");
    if (saved->format != format_of(tensor)) set_format(tensor, saved->format);
  }
}

}  // namespace
}  // namespace serialization

std::unordered_map<std::string, bool> tensor_metadata(const at::Tensor& tensor) {
  return torch::jit::getTensorMetadata(tensor);
}

void set_tensor_metadata(const at::Tensor& tensor, std::unordered_map<std::string, bool> metadata) {
  torch::jit::setTensorMetadata(tensor, std::move(metadata));
}

void install_serialization() {
  torch::jit::TensorBackendMetaRegistry(kNpu, serialization::describe, serialization::restore);
}

}  // namespace foothill::npu
