#include "kernels/rowwise/mix_rows.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/table.h"
#include "support/parallel.h"

namespace foothill {

void mix_rows(std::span<const Matrix> in, std::span<const RowTerm> terms, const MutableMatrix& out,
              const Context& context) {
  if (out.rows == 0 || out.columns == 0) return;
  // A counting sort by output row. Placing the terms moves each row's start to its end.
  std::vector<std::int64_t> ends(out.rows + 1);
  for (const RowTerm& term : terms) ++ends[term.to + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<WeightedRow> sorted(terms.size());
  for (const RowTerm& term : terms) {
    sorted[ends[term.to]++] = {in[term.source].at(term.from, 0), term.weight};
  }

  const ElementTable& steps = kernel_table(context.isa).element;
  const std::int64_t row_bytes = bytes(out.dtype, out.columns);
  const double rows_touched = 1 + static_cast<double>(terms.size()) / static_cast<double>(out.rows);
  const double cycles = 20 + rows_touched * static_cast<double>(row_bytes) / 8;
  for_each_range(context, out.rows, cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t first = row == 0 ? 0 : ends[row - 1];
      const std::int64_t count = ends[row] - first;
      if (count == 0) {
        std::memset(out.at(row, 0), 0, row_bytes);
      } else if (count == 1 && sorted[first].weight == 1) {
        std::memcpy(out.at(row, 0), sorted[first].data, row_bytes);
      } else {
        steps.mix(out.dtype, &sorted[first], count, out.at(row, 0), out.columns);
      }
    }
  });
}

void dot_rows(const Matrix& in, const Matrix& other, std::span<const RowTerm> terms, float* out,
              const Context& context) {
  const SoftmaxTable& steps = kernel_table(context.isa).softmax;
  const double cycles = 30 + 0.25 * static_cast<double>(in.columns);
  for_each_range(context, std::ssize(terms), cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      out[i] = static_cast<float>(steps.dot({in.at(terms[i].from, 0), in.dtype},
                                            {other.at(terms[i].to, 0), in.dtype}, in.columns));
    }
  });
}

}  // namespace foothill
