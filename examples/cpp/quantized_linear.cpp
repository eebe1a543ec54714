// An int8 linear layer with GELU, on four threads, compared with the same layer in float64.

#include <foothill/error.h>
#include <foothill/matmul.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <future>
#include <iostream>
#include <random>
#include <vector>

using namespace foothill;

namespace {

/// A real program would hand the calls to its own thread pool.
void on_new_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> calls(count);
  for (int i = 0; i < count; ++i) calls[i] = std::async(std::launch::async, body, i);
  for (auto& call : calls) call.get();
}

std::vector<std::int8_t> random_codes(std::int64_t count, unsigned seed) {
  std::vector<std::int8_t> codes(count);
  std::ranges::generate(codes, std::mt19937(seed));
  return codes;
}

}  // namespace

int main() try {
  const std::int64_t m = 33, k = 300, n = 500;
  const std::vector<std::int8_t> x = random_codes(m * k, 1), w = random_codes(k * n, 2);
  const std::vector<float> row_scale(m, 0.01F), column_scale(n, 0.001F);
  std::vector<float> y(m * n);

  const Context context{.threads = 4, .parallel_for = on_new_threads};

  // Once: int8 weights of k x n.
  const PackedMatrix weights(Matrix{w.data(), DType::kInt8, k, n}, context);

  // y = gelu(x @ w * column_scale * row_scale)
  const Epilogue epilogue{.column_scale = {column_scale.data()},
                          .row_scale = {row_scale.data()},
                          .activation = Activation::kGeluErf};
  matmul(Matrix{x.data(), DType::kInt8, m, k}, weights,
         MutableMatrix{y.data(), DType::kFloat32, m, n}, epilogue, context);

  int wrong = 0;
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t j = 0; j < n; ++j) {
      double sum = 0;
      for (std::int64_t p = 0; p < k; ++p) sum += x[i * k + p] * w[p * n + j];
      sum *= double{column_scale[j]} * row_scale[i];
      const double exact = sum * std::erfc(-sum / std::sqrt(2.0)) / 2;
      if (!(std::abs(y[i * n + j] - exact) < 1e-5)) ++wrong;
    }
  }
  std::cout << name(context.isa) << ": " << wrong << " of " << y.size()
            << " results differ from float64 by 1e-5 or more\n";
  return wrong == 0 ? 0 : 1;
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
