// Rotary position embedding.

#include "kernels/rowwise/rotary.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include <string>
#include <string_view>
#include <tuple>

#include "torch/device/hazards/stream_order.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/no_derivative.h"

namespace foothill::npu::rotary_ops {
namespace {

/// How far apart the elements of a pair are.
c10::SymInt span_of(std::string_view mode, const c10::SymInt& width) {
  return mode == "interleave" ? 1 : width / (mode == "half" ? 2 : 4);
}

void check_width(const Call& check, const char* argument, const Tensor& tensor,
                 std::string_view mode) {
  const std::int64_t step = mode == "quarter" ? 4 : 2;
  const std::int64_t most = is_chip(Generation::k950) ? 1024 : 894;
  check.require(tensor.sym_size(-1) % step == 0 && tensor.sym_size(-1) <= most,
                "the last dimension of ", argument, " must be a multiple of ", step, " up to ",
                most, ", but got shape ", tensor.sym_sizes());
}

Tensor with_dense_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

std::array<std::int64_t, 3> row_strides(const Tensor& tensor) {
  std::array<std::int64_t, 3> strides{};
  for (std::int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1) strides[dim + 4 - tensor.dim()] = tensor.stride(dim);
  }
  return strides;
}

/// Writes as much of each row as the tables cover. `out` has dense rows, and may be `x`.
void write_rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, std::string_view mode,
                   const Tensor& out) {
  void* target = output_data(out);
  const std::array in{with_dense_rows(x), with_dense_rows(cos), with_dense_rows(sin)};
  const auto grid = [](const Tensor& tensor) {
    return RowGrid<const void>{tensor.const_data_ptr(), row_strides(tensor)};
  };
  rotate({.dtype = kernel_dtype(x.scalar_type()),
          .sizes = {x.dim() == 4 ? x.size(0) : 1, x.size(-3), x.size(-2)},
          .width = cos.size(-1),
          .span = span_of(mode, cos.size(-1)).expect_int(),
          .x = grid(in[0]),
          .cos = grid(in[1]),
          .sin = grid(in[2]),
          .out = {target, row_strides(out)}},
         kernel_context());
}

void check_rotary_mul(const Call& check, const Tensor& self, const Tensor& r1, const Tensor& r2,
                      std::string_view mode) {
  check.require(r1.defined() && r2.defined(), "r1 and r2 must be tensors, but got None");
  check.implemented(!is_chip(Generation::k950) || mode != "interleave-half",
                    "rotary_mode 'interleave-half'");
  check.require(
      mode == "half" || mode == "interleave" || (is_chip(Generation::k950) && mode == "quarter"),
      "The rotary_mode of ", check.op(), " should be half or interleave, but got ", mode);
  for (const auto& [argument, tensor] : {std::pair{"self", &self}, {"r1", &r1}, {"r2", &r2}}) {
    check.check_tensor(argument, *tensor, {at::kHalf, at::kBFloat16, at::kFloat});
  }
  check.check_rank("self", self, 3, 4);
  check_width(check, "self", self, mode);
  check.check_rank("r1, like self,", r1, self.dim(), self.dim());
  check.check_shape("r2, like r1,", r2, {r1.sym_sizes()});
  int varying_axes = 0;
  for (std::int64_t dim = 0; dim < self.dim(); ++dim) {
    if (dim + 1 < self.dim() && r1.sym_size(dim) == 1) continue;
    check.require(r1.sym_size(dim) == self.sym_size(dim), "r1 must have the last ",
                  "dimension of self and broadcast to its shape ", self.sym_sizes(), ", but got ",
                  r1.sym_sizes());
    ++varying_axes;
  }
  check.require(mode != "interleave" || varying_axes <= 2 || is_chip(Generation::k950),
                "in interleave mode r1 may vary only along the sequence and the last dimension, ",
                "but got shape ", r1.sym_sizes());
}

/// A call does not name its layout, but the tables repeat only along the batch and the heads.
void report_many_heads(const Call& check, const Tensor& self, const Tensor& r1,
                       std::string_view mode) {
  constexpr std::int64_t kLimit = 1000;
  if (self.numel() < kLimit * r1.numel() || is_chip(Generation::k950)) return;
  bool exceeds = mode == "interleave";
  for (std::int64_t dim = 0; dim < self.dim(); ++dim) {
    exceeds |= self.size(dim) >= kLimit * r1.size(dim);
  }
  if (!exceeds) return;
  report_argument(
      check.op(),
      c10::str("the batch and the heads, and in interleave mode their product, must ", "be below ",
               kLimit, ", but self is ", self.sizes(), " and r1 ", r1.sizes()),
      "Split the batch.");
}

Tensor npu_rotary_mul(const Tensor& self, const Tensor& r1, const Tensor& r2, std::string_view mode,
                      const std::optional<Tensor>& rotate) {
  const Call check("npu_rotary_mul", "self", self);
  check_rotary_mul(check, self, r1, r2, mode);
  const Tensor& matrix = or_undefined(rotate);
  check.check_tensor("rotate", matrix, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_shape("rotate", matrix, {{self.sym_size(-1), self.sym_size(-1)}});
  Tensor out = new_output(self.sym_sizes(), self.scalar_type(), self);
  if (self.is_meta() || self.numel() == 0) return out;

  report_many_heads(check, self, r1, mode);
  const at::AutoDispatchBelowADInplaceOrView below;
  const Tensor cos = r1.to(self.scalar_type());
  const Tensor sin = r2.to(self.scalar_type());
  if (matrix.defined()) {
    const Tensor x = self.to(at::kFloat);
    out.copy_(x.matmul(matrix.to(at::kFloat)).mul_(sin).addcmul_(x, cos));
  } else {
    write_rotated(self, cos, sin, mode, out);
  }
  return out;
}

/// Makes `(-b, sign * a)` of each pair `(a, b)`.
Tensor turned(const Tensor& x, std::string_view mode, int sign) {
  const c10::SymInt blocks = mode == "interleave" ? x.sym_size(-1) / 2 : mode == "half" ? 1 : 2;
  const Tensor pairs = x.unflatten_symint(-1, {blocks, 2, span_of(mode, x.sym_size(-1))});
  return at::cat({pairs.narrow(-2, 1, 1).neg(), pairs.narrow(-2, 0, 1).mul(sign)}, -2).flatten(-3);
}

const auto& rotary_mul_operator() {
  static const auto op = typed_operator<decltype(npu_rotary_mul)>("npu::npu_rotary_mul");
  return op;
}

/// The transposed rotation is a rotation too, with each sine negated and moved to its partner.
Tensor input_gradient(const Tensor& dy, const Tensor& r1, const Tensor& r2, std::string_view mode) {
  return rotary_mul_operator().call(dy, r1, turned(r2, mode, -1), mode, std::nullopt);
}

/// The gradient of a table of this shape that multiplies `factor`.
Tensor table_gradient(const Tensor& dy, const Tensor& factor, c10::SymIntArrayRef shape) {
  return dy.to(at::kFloat).mul(factor).sum_to_size_symint(shape).to(dy.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor> all_gradients(const Tensor& dy, const Tensor& self,
                                                 const Tensor& r1, const Tensor& r2,
                                                 std::string_view mode) {
  return {input_gradient(dy, r1, r2, mode), table_gradient(dy, self, r1.sym_sizes()),
          table_gradient(dy, turned(self, mode, 1), r1.sym_sizes())};
}

std::tuple<Tensor, Tensor, Tensor> npu_rotary_mul_backward(const Tensor& grad, const Tensor& self,
                                                           const Tensor& r1, const Tensor& r2,
                                                           std::string_view mode) {
  const Call check("npu_rotary_mul_backward", "self", self);
  check_rotary_mul(check, self, r1, r2, mode);
  check.check_needed("grad", grad);
  check.check_tensor("grad", grad, {at::kHalf, at::kBFloat16, at::kFloat});
  check.check_shape("grad, like self,", grad, {self.sym_sizes()});
  const Tensor dy = grad.to(self.scalar_type());
  if (r1.requires_grad() || r2.requires_grad()) return all_gradients(dy, self, r1, r2, mode);
  // Upstream then keeps self from its kernel.
  const auto unwritten = [&] { return mark_unwritten(dy.new_empty_symint(r1.sym_sizes())); };
  return {input_gradient(dy, r1, r2, mode), unwritten(), unwritten()};
}

Tensor rotary_mul_with_gradient(const Tensor& self, const Tensor& r1, const Tensor& r2,
                                std::string_view rotary_mode, const std::optional<Tensor>& rotate) {
  static constexpr const char* kOp = "npu_rotary_mul";
  Tensor out = call_below_autograd(rotary_mul_operator(), self, r1, r2, rotary_mode, rotate);
  const bool tables = wants_gradient(kOp, r1) || wants_gradient(kOp, r2);
  const Tensor& matrix = or_undefined(rotate);
  if (!wants_gradient(kOp, self) && !wants_gradient(kOp, matrix) && !tables) return out;
  if (matrix.defined()) {
    // Upstream's formula takes no notice of the matrix, and so is that of another rotation.
    refuse_gradient(c10::str(kOp, ": there is no gradient when rotate is given"), {out},
                    {self, r1, r2, matrix});
    return out;
  }
  const auto backward = [mode = std::string(rotary_mode)](const Tensor& dy,
                                                          const Tensors& saved) -> Tensors {
    if (!saved[0].defined()) return {input_gradient(dy, saved[1], saved[2], mode), {}, {}};
    const auto [dx, dr1, dr2] = all_gradients(dy, saved[0], saved[1], saved[2], mode);
    return {dx, dr1, dr2};
  };
  attach_gradient(kOp, out, {self, r1, r2}, {tables ? self : Tensor(), r1, r2}, backward,
                  std::vector<c10::IValue>{rotary_mode}, Differentiable::kAgain);
  return out;
}

void check_query_and_key(const Call& check, const Tensor& query, const Tensor& key,
                         const Tensor& cos, const Tensor& sin, std::string_view layout,
                         std::string_view mode) {
  check.require(key.defined() && cos.defined() && sin.defined(),
                "key, cos and sin must be tensors, but got None");
  check.require(mode == "half" || mode == "quarter" || mode == "interleave",
                "rotary_mode should be half/quarter/interleave, but got ", mode);
  if (mode != "half") check.require_chip(Chips::kOnly950, c10::str("rotary_mode '", mode, "'"));
  if (layout == "BNSD" || layout == "SBND")
    check.require_chip(Chips::kOnly950, c10::str("layout '", layout, "'"));
  const std::int64_t rank = layout == "TND" ? 3 : 4;
  check.check_tensor("query", query, {at::kHalf, at::kBFloat16, at::kFloat});
  for (const auto& [argument, tensor] :
       {std::pair{"query", &query}, {"key", &key}, {"cos", &cos}, {"sin", &sin}}) {
    check.check_tensor(argument, *tensor, {query.scalar_type()});
    check.check_rank(argument, *tensor, rank, rank);
    check_width(check, argument, *tensor, mode);
    if (is_chip(Generation::k950)) continue;
    check.check_not_empty(argument, *tensor);
    TORCH_CHECK(tensor->sym_size(-1) == 64 || tensor->sym_size(-1) == 128, check.op(),
                ": the last dimension of ", argument, " must be 64 or 128, but got shape ",
                tensor->sym_sizes());
  }
  const std::int64_t heads = layout == "BNSD" ? 1 : rank - 2;
  c10::SymDimVector shape(query.sym_sizes());
  shape[heads] = key.sym_size(heads);
  check.check_shape("key", key, {shape});
  shape[heads] = 1;
  shape.back() = shape.back().min(cos.sym_size(-1));
  const std::int64_t batch = layout == "SBND" ? 1 : 0;
  if (is_chip(Generation::k950) && rank == 4 && cos.sym_size(batch) == 1) shape[batch] = 1;
  check.check_shape("cos", cos, {shape});
  check.check_shape("sin", sin, {shape});
}

void rotate_in_place(const Tensor& query, const Tensor& key, const Tensor& cos, const Tensor& sin,
                     std::string_view layout, std::string_view mode) {
  const Call check("npu_apply_rotary_pos_emb", "query", query);
  check_query_and_key(check, query, key, cos, sin, layout, mode);
  if (query.is_meta()) return;
  if (layout != "BSND" && layout != "BSH" && layout != "TND" && layout != "BNSD" &&
      layout != "SBND") {
    report_argument(check.op(),
                    c10::str("the chip takes the unknown layout '", layout, "' for BSND"),
                    "Pass BSND, TND, BNSD or SBND.");
  }
  at::assert_no_overlap(query, key);
  for (const Tensor* x : {&query, &key}) {
    at::assert_no_internal_overlap(*x);
    at::assert_no_overlap(*x, cos);
    at::assert_no_overlap(*x, sin);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  for (const Tensor* x : {&query, &key}) {
    x->unsafeGetTensorImpl()->bump_version();
    note_write(*x);
    const Tensor rows = with_dense_rows(*x);
    write_rotated(rows, cos, sin, mode, rows);
    if (!rows.is_same(*x)) x->copy_(rows);
  }
}

/// PyTorch's compiler follows writes only in operators that return no alias, hence the inner one.
std::tuple<Tensor, Tensor> npu_apply_rotary_pos_emb(const Tensor& query, const Tensor& key,
                                                    const Tensor& cos, const Tensor& sin,
                                                    std::string_view layout,
                                                    std::string_view mode) {
  static const auto op = typed_operator<decltype(rotate_in_place)>("npu::_rotate_in_place");
  op.call(query, key, cos, sin, layout, mode);
  return {query, key};
}

const Entries kEntries{
    {.name = "npu::npu_rotary_mul", .limits = "rotary_mode 'interleave-half'"},
    {.name = "npu::npu_rotary_mul_backward", .limits = "rotary_mode 'interleave-half'"},
    {.name = "npu::npu_apply_rotary_pos_emb"},
    {.name = "npu::_rotate_in_place"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', "
      "Tensor? rotate=None) -> Tensor",
      on_any_device(TORCH_FN(npu_rotary_mul)));
  m.impl("npu_rotary_mul", c10::DispatchKey::Autograd, TORCH_FN(rotary_mul_with_gradient));
  m.def(
      "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
      "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
      TORCH_FN(npu_rotary_mul_backward));
  m.def(
      "_rotate_in_place(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, str layout, "
      "str rotary_mode) -> ()",
      on_any_device(TORCH_FN(rotate_in_place)));
  m.def(
      "npu_apply_rotary_pos_emb(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, "
      "str layout='BSND', str rotary_mode='half') -> (Tensor(a!), Tensor(b!))",
      TORCH_FN(npu_apply_rotary_pos_emb));
}

}  // namespace foothill::npu::rotary_ops
