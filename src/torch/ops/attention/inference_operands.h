// The arguments of the inference operators: their shapes, and the checks that need no values.

#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "torch/ops/attention/arguments.h"
#include "torch/ops/attention/layout.h"

namespace foothill::npu::attention::inference {

/// An underscore parts the layout of the inputs from that of the output. Each operator takes the
/// first few.
inline constexpr std::array<std::string_view, 14> kLayouts{
    "BSH",      "BSND",      "BNSD",     "BNSD_BSND", "TND",       "NSD",     "NTD",
    "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"};

/// The query and the value of a call, which decide the shapes of its results.
struct Operands {
  Operands(const Arguments& arguments, std::size_t layouts);

  bool packed() const { return layout.find('T') != std::string_view::npos; }
  std::string_view cache_layout(const char* argument, const at::Tensor& cache) const;
  c10::SymDimVector out_sizes() const {
    return sizes_of({queries.batch, queries.heads, queries.tokens, values.width}, out_layout);
  }
  std::string_view lse_layout() const { return packed() ? "TND" : "BNSD"; }
  c10::SymDimVector lse_sizes() const {
    return sizes_of({queries.batch, queries.heads, queries.tokens, 1}, lse_layout());
  }
  Results new_results() const;

  const at::Tensor& query;
  const at::Tensor& value;
  Call check;
  Argument out_scale;
  bool paged;
  bool wants_lse;
  std::string_view layout;
  std::string_view out_layout;
  Extents queries;
  Extents values;
};

void check_both_or_neither(const Call& check, const Argument& one, const Argument& other);

/// All that can be checked without reading a tensor or a list of lengths.
void check_options(const Operands& in, const Arguments& arguments);

}  // namespace foothill::npu::attention::inference
