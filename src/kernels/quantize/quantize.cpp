#include "kernels/quantize/quantize.h"

#include <algorithm>
#include <limits>
#include <mutex>

#include "kernels/table.h"
#include "support/integers.h"
#include "support/parallel.h"

namespace foothill {
namespace {

struct Piece {
  std::int64_t row = -1;
  std::int64_t column = 0;
  std::int64_t count = 0;

  bool operator==(const Piece&) const = default;
};

/// Gives pieces of a source as float32.
class Reader {
 public:
  Reader(const KernelTable& table, const Source& source) : table_(table), source_(source) {}

  const float* read(const Piece& piece) {
    // A block of one piece is widened once, though it is read twice.
    if (piece == last_) return values_;
    last_ = piece;
    const Matrix& matrix = source_.values;
    const std::byte* in = matrix.at(piece.row, piece.column);
    values_ = reinterpret_cast<const float*>(in);
    if (matrix.dtype != DType::kFloat32) {
      table_.convert(in, matrix.dtype, wide_.data(), DType::kFloat32, piece.count);
      values_ = wide_.data();
    }
    if (source_.smoothing) {
      const Factors factors =
          source_.smoothing.piece(table_.quantize, piece.row, piece.column, piece.count, factors_);
      table_.quantize.rescale(values_, piece.count, {}, factors, wide_.data());
      values_ = wide_.data();
    }
    return values_;
  }

  /// The same columns of the next row.
  Prefetch below(const Piece& piece) const {
    const Matrix& matrix = source_.values;
    return {matrix.at(smaller(piece.row + 1, matrix.rows - 1), piece.column),
            bytes(matrix.dtype, 1)};
  }

 private:
  alignas(64) PieceBuffer wide_;
  alignas(64) PieceBuffer factors_;
  const KernelTable& table_;
  const Source& source_;
  Piece last_;
  const float* values_ = nullptr;
};

/// Shares out the pieces of a matrix. Each call of `work(for_each)` sets up its buffers, and then
/// calls `for_each(body)` to have `body(piece)` called for its share.
template <class Work>
void share_pieces(const Context& context, std::int64_t rows, std::int64_t columns,
                  const Work& work) {
  const std::int64_t per_row = ceil_div(columns, kPiece);
  const double cycles = 50 + kQuantizeCycles * static_cast<double>(smaller(columns, kPiece));
  for_each_range(context, rows * per_row, cycles, [&](std::int64_t begin, std::int64_t end) {
    work([&](const auto& body) {
      for (std::int64_t i = begin; i < end; ++i) {
        const std::int64_t column = i % per_row * kPiece;
        body(Piece{i / per_row, column, smaller(kPiece, columns - column)});
      }
    });
  });
}

/// Quantises strips: the blocks that lie side by side in some columns.
class StripQuantizer {
 public:
  StripQuantizer(const KernelTable& table, const Source& source, const BlockQuantization& how,
                 const MutableCodes& out)
      : reader_(table, source), steps_(table.quantize), how_(how), out_(out) {}

  /// One block, or as many as a piece holds. Tall strips are narrower, to stay in the L2 cache.
  static std::int64_t width(BlockShape block) {
    return larger(block.columns, round_down(block.rows == 1 ? kPiece : 512, 2 * block.columns));
  }

  void run(std::int64_t block_row, std::int64_t first_column, std::int64_t columns) {
    const BlockShape block = how_.block;
    const auto for_each_piece = [&](const auto& body) {
      const std::int64_t end_row = smaller(out_.rows, (block_row + 1) * block.rows);
      for (std::int64_t row = block_row * block.rows; row < end_row; ++row) {
        for (std::int64_t done = 0; done < columns; done += kPiece) {
          const Piece piece{row, first_column + done, smaller(kPiece, columns - done)};
          body(piece, reader_.read(piece));
        }
      }
    };

    const std::int64_t count = ceil_div(columns, block.columns);
    const std::span highest(highest_.data(), count);
    const std::span lowest(lowest_.data(), how_.asymmetric ? count : 0);
    const Extreme upper = how_.asymmetric ? Extreme::kHighest : Extreme::kMagnitude;
    std::ranges::fill(highest, least_extreme(upper));
    std::ranges::fill(lowest, least_extreme(Extreme::kLowest));
    for_each_piece([&](const Piece& piece, const float* values) {
      steps_.measure(values, piece.count, block.columns, upper, highest.data());
      if (lowest.empty()) return;
      steps_.measure(values, piece.count, block.columns, Extreme::kLowest, lowest.data());
    });
    how_.choose({block_row, first_column / block.columns, highest, lowest});

    // A strip of several pieces is one block, so the first piece's factors serve them all.
    const auto factors = [&](std::span<float> values, PieceBuffer& buffer) {
      const Grid grid{values.empty() ? nullptr : values.data(), 0, 1, block};
      return grid.piece(steps_, 0, 0, smaller(kPiece, columns), buffer);
    };
    Encoding encoding{factors(highest, scales_), factors(lowest, offsets_), how_.divide,
                      how_.rounding};
    for_each_piece([&](const Piece& piece, const float* values) {
      encoding.ahead = reader_.below(piece);
      steps_.encode(values, piece.count, encoding, out_.code, out_.at(piece.row, piece.column));
    });
  }

 private:
  Reader reader_;
  PieceBuffer highest_, lowest_, scales_, offsets_;
  const QuantizeTable& steps_;
  const BlockQuantization& how_;
  const MutableCodes& out_;
};

}  // namespace

void quantize(const Source& source, const Quantization& how, const MutableCodes& out,
              const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const QuantizeTable& steps = table.quantize;
  share_pieces(context, out.rows, out.columns, [&](const auto& for_each) {
    Reader reader(table, source);
    alignas(64) PieceBuffer scales, offsets;
    for_each([&](const Piece& piece) {
      const auto [row, column, count] = piece;
      const Encoding encoding{how.scale.piece(steps, row, column, count, scales),
                              how.offset.piece(steps, row, column, count, offsets), how.divide,
                              how.rounding, reader.below(piece)};
      steps.encode(reader.read(piece), count, encoding, out.code, out.at(row, column));
    });
  });
}

void dequantize(const Codes& codes, const Dequantization& how, const MutableMatrix& out,
                const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  const QuantizeTable& steps = table.quantize;
  share_pieces(context, out.rows, out.columns, [&](const auto& for_each) {
    alignas(64) PieceBuffer wide, scales, offsets;
    for_each([&](const Piece& piece) {
      const auto factors = [&](const Grid& grid, PieceBuffer& buffer) {
        return grid.piece(steps, how.first_row + piece.row, how.first_column + piece.column,
                          piece.count, buffer);
      };
      std::byte* target = out.at(piece.row, piece.column);
      const bool narrows = out.dtype != DType::kFloat32;
      float* values = narrows ? wide.data() : reinterpret_cast<float*>(target);
      steps.decode(codes.at(piece.row, piece.column), codes.code, piece.count, values);
      if (how.scale || how.offset) {
        steps.rescale(values, piece.count, factors(how.offset, offsets), factors(how.scale, scales),
                      values);
      }
      if (narrows) table.convert(values, DType::kFloat32, target, out.dtype, piece.count);
    });
  });
}

float least_extreme(Extreme extreme) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (extreme == Extreme::kMagnitude) return 0;
  return extreme == Extreme::kHighest ? -kInfinity : kInfinity;
}

float measure(const Source& source, Extreme extreme, float so_far, const Context& context) {
  const KernelTable& table = kernel_table(context.isa);
  std::mutex mutex;
  share_pieces(context, source.values.rows, source.values.columns, [&](const auto& for_each) {
    Reader reader(table, source);
    float own = least_extreme(extreme);
    for_each([&](const Piece& piece) {
      table.quantize.measure(reader.read(piece), piece.count, kPiece, extreme, &own);
    });
    const std::scoped_lock lock(mutex);
    table.quantize.measure(&own, 1, 1, extreme, &so_far);
  });
  return so_far;
}

void quantize_blocks(const Source& source, const BlockQuantization& how, const MutableCodes& out,
                     const Context& context) {
  if (out.rows == 0 || out.columns == 0) return;
  const KernelTable& table = kernel_table(context.isa);
  const std::int64_t width = StripQuantizer::width(how.block);
  const std::int64_t per_row = ceil_div(out.columns, width);
  const std::int64_t elements = smaller(how.block.rows, out.rows) * smaller(width, out.columns);
  for_each_range(context, ceil_div(out.rows, how.block.rows) * per_row,
                 100 + kQuantizeCycles * static_cast<double>(elements),
                 [&](std::int64_t begin, std::int64_t end) {
                   StripQuantizer quantizer(table, source, how, out);
                   for (std::int64_t strip = begin; strip < end; ++strip) {
                     const std::int64_t column = strip % per_row * width;
                     quantizer.run(strip / per_row, column, smaller(width, out.columns - column));
                   }
                 });
}

}  // namespace foothill
