// foothill._C.aicore, for foothill._asc. That checks the types of the user's arguments, and the
// machine their values. Enumerations travel as their names, and small structures as tuples.

#include "bindings/aicore.h"

#include <pybind11/stl.h>

#include <bit>
#include <set>

#include "aicore/copy.h"
#include "aicore/matmul.h"
#include "aicore/queue.h"
#include "aicore/vector.h"
#include "bindings/kernel_arguments.h"
#include "torch/ops/core/tier.h"

namespace foothill::aicore {
namespace {

namespace py = pybind11;
using Int = std::int64_t;
using Name = std::string_view;

#define FOOTHILL_FIELD(name) std::pair(#name, &Tiling::name)
constexpr std::array kTilingFields{FOOTHILL_FIELD(used_core_num),
                                   FOOTHILL_FIELD(m),
                                   FOOTHILL_FIELD(n),
                                   FOOTHILL_FIELD(k_a),
                                   FOOTHILL_FIELD(k_b),
                                   FOOTHILL_FIELD(single_core_m),
                                   FOOTHILL_FIELD(single_core_n),
                                   FOOTHILL_FIELD(single_core_k),
                                   FOOTHILL_FIELD(base_m),
                                   FOOTHILL_FIELD(base_n),
                                   FOOTHILL_FIELD(base_k),
                                   FOOTHILL_FIELD(depth_a1),
                                   FOOTHILL_FIELD(depth_b1),
                                   FOOTHILL_FIELD(step_m),
                                   FOOTHILL_FIELD(step_n),
                                   FOOTHILL_FIELD(step_k_a),
                                   FOOTHILL_FIELD(step_k_b),
                                   FOOTHILL_FIELD(is_bias),
                                   FOOTHILL_FIELD(iterate_order),
                                   FOOTHILL_FIELD(db_l0a),
                                   FOOTHILL_FIELD(db_l0b),
                                   FOOTHILL_FIELD(db_l0c),
                                   FOOTHILL_FIELD(share_l1_size),
                                   FOOTHILL_FIELD(share_l0c_size),
                                   FOOTHILL_FIELD(share_ub_size)};
#undef FOOTHILL_FIELD

template <class T>
T item(py::handle tuple, int index) {
  return py::reinterpret_borrow<py::tuple>(tuple)[index].cast<T>();
}

/// The innermost Python line that is not in the folder of the front end.
Site user_line(Name front_end) {
  static std::set<std::string, std::less<>> files;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    const char* file = PyUnicode_AsUTF8(code->co_filename);
    Py_DECREF(code);  // The frame holds it still.
    if (file == nullptr) {
      PyErr_Clear();
      file = "<a file whose name is not UTF-8>";
    }
    if (!Name(file).starts_with(front_end)) {
      auto known = files.find(Name(file));
      if (known == files.end()) known = files.emplace(file).first;
      return {known->c_str(), PyFrame_GetLineNumber(raw)};
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {};
}

/// (tensor, block stride, repeat stride), or a number.
Operand operand(py::handle value) {
  if (!PyTuple_Check(value.ptr())) return {.tensor = {}, .scalar = value.cast<Scalar>()};
  return {item<Tensor>(value, 0), item<Int>(value, 1), item<Int>(value, 2)};
}

Extent extent(py::handle value) {
  return {item<Int>(value, 0), item<std::optional<Int>>(value, 1),
          item<decltype(Extent::mask)>(value, 2)};
}

Bursts bursts(py::handle value) {
  return {item<Int>(value, 0), item<Int>(value, 1), item<Int>(value, 2), item<Int>(value, 3)};
}

/// For each of a, b and c (dtype, is global, is NZ, is transposed), and the dtype of the bias.
MatmulTypes matmul_types(py::handle value) {
  const auto matrix = [&](int index) -> MatrixType {
    const auto type = item<py::object>(value, index);
    return {element_named(item<std::string>(type, 0)), item<bool>(type, 1), item<bool>(type, 2),
            item<bool>(type, 3)};
  };
  const auto bias = item<std::optional<std::string>>(value, 3);
  return {matrix(0), matrix(1), matrix(2),
          bias ? std::optional(element_named(*bias)) : std::nullopt};
}

void bind_launch(py::module_& module) {
  module.def("capacity", [](Name position) {
    return capacity(position_named(position).space, current_chip());
  });
  py::class_<Tensor>(module, "Tensor")
      .def("size", &Tensor::size)
      .def("slice", &Tensor::slice)
      .def("peek", &Tensor::peek)
      .def("address", [](const Tensor& tensor) { return tensor.address; })
      .def("was_written", &Tensor::was_written)
      .def("reinterpreted", [](const Tensor& tensor, Name type) {
        return tensor.reinterpreted(element_named(type));
      });
  py::class_<Launch, std::shared_ptr<Launch>>(module, "Launch")
      .def(py::init([](const std::string& kernel, int blocks, const std::string& front_end,
                       const py::object& report, const py::object& pause) {
        const Driver driver{[front_end] { return user_line(front_end); },
                            [report](const Finding& found) {
                              report(found.message, found.site.file, found.site.line, found.fatal);
                            },
                            [pause] { pause(); }};
        return std::make_shared<Launch>(kernel, blocks, Context{npu::current_isa()}, driver);
      }))
      .def("lend",
           [](Launch& launch, std::uintptr_t data, Int allocated, Int offset, Int size, Name type) {
             return launch.lend(std::bit_cast<std::byte*>(data), allocated, offset, size,
                                element_named(type));
           })
      .def("version", &Launch::version)
      .def("next_phase", &Launch::next_phase)
      .def("close", &Launch::close);
}

void bind_memories(py::module_& module, py::class_<Core>& core) {
  core.def("reset_memories", &Core::reset_memories)
      .def("reserve_scratch",
           [](Core& self, Name position, Int size) {
             return reserve_scratch(self, position_named(position), size);
           })
      .def("place",
           [](Core& self, Name position, Int address, Int size) {
             self.issue("LocalTensor");
             return self.place(position_named(position).space, address, size);
           })
      .def("get_value", get_value)
      .def("set_value", set_value)
      .def("copy_elements", copy_elements)
      .def("copy_bursts", [](Core& self, const Tensor& dst, const Tensor& src,
                             py::handle shape) { copy_bursts(self, dst, src, bursts(shape)); })
      .def("copy_padded",
           [](Core& self, const Tensor& dst, const Tensor& src, py::handle shape, py::handle pad) {
             std::optional<Padding> padding;
             if (!pad.is_none()) {
               padding = {item<Int>(pad, 0), item<Int>(pad, 1),
                          item<std::optional<Scalar>>(pad, 2)};
             }
             copy_padded(self, dst, src, bursts(shape), padding);
           })
      .def("set_atomic", [](Core& self, Name atomic, Name type) {
        self.set_atomic(atomic_named(atomic),
                        type.empty() ? std::nullopt : std::optional(element_named(type)));
      });
  py::class_<Queue>(module, "Queue")
      .def(py::init([](Core& owner, Name from, Name to, Int depth, Int count, Int size) {
        return Queue(owner, position_named(from), position_named(to), depth, count, size);
      }))
      .def("allocate", [](Queue& queue, Core& on,
                          Name type) { return queue.allocate(on, element_named(type)); })
      .def("dequeue",
           [](Queue& queue, Core& on, Name type) { return queue.dequeue(on, element_named(type)); })
      .def("enqueue", &Queue::enqueue)
      .def("release", &Queue::release)
      .def("queued", &Queue::queued)
      .def("idle", &Queue::idle);
}

void bind_synchronisation(py::class_<Core>& core) {
  core.def("set_flag", [](Core& self, Name from, Name to,
                          Int id) { self.set_flag(pipe_named(from), pipe_named(to), id); })
      .def("wait_flag", [](Core& self, Name from, Name to,
                           Int id) { return self.wait_flag(pipe_named(from), pipe_named(to), id); })
      .def("pipe_barrier",
           [](Core& self, Name pipe) {
             self.pipe_barrier(pipe == "ALL" ? std::nullopt : std::optional(pipe_named(pipe)));
           })
      .def("arrive", &Core::arrive)
      .def("give_up", &Core::give_up)
      .def("give_up_polling", &Core::give_up_polling)
      .def("digest", &Core::digest)
      .def("finish", &Core::finish);
}

void bind_vector_unit(py::class_<Core>& core) {
  using Any = py::handle;
  core.def("elementwise",
           [](Core& self, Name instruction, Any dst, Any a, Any b, Any lanes) {
             elementwise(self, instruction, operand(dst), operand(a),
                         b.is_none() ? std::nullopt : std::optional(operand(b)), extent(lanes));
           })
      .def("cast",
           [](Core& self, Any dst, Any src, Name rounding, Any lanes) {
             cast(self, operand(dst), operand(src), rounding_named(rounding), extent(lanes));
           })
      .def("compare",
           [](Core& self, const Tensor& dst, Any a, Any b, Name mode, Any lanes) {
             compare(self, dst, operand(a), operand(b), comparison_named(mode), extent(lanes));
           })
      .def("select",
           [](Core& self, Any dst, const Tensor& bits, Any a, Any b, bool same_bits, Any lanes) {
             select(self, operand(dst), bits, operand(a), operand(b), same_bits, extent(lanes));
           })
      .def("broadcast_blocks",
           [](Core& self, Any dst, const Tensor& src, Int repeats) {
             broadcast_blocks(self, operand(dst), src, repeats);
           })
      .def("count_up", count_up)
      .def("reduce",
           [](Core& self, Name instruction, const Tensor& dst, Any src, const Tensor& work,
              bool with_index, Any lanes) {
             reduce(self, instruction, dst, operand(src), work, with_index, extent(lanes));
           })
      .def("reduce_groups", [](Core& self, Name instruction, const Tensor& dst, Int stride, Any src,
                               Name order, Any lanes) {
        reduce_groups(self, instruction, dst, stride, operand(src), reduce_order_named(order),
                      extent(lanes));
      });
}

/// The fields of the best tiling by name, or None.
py::object search(py::handle types, const Mnk& shape, const std::array<Int, 4>& whole, Int cores,
                  const Mnk& single, const Mnk& base, std::optional<Int> order, bool split_k,
                  const Mnk& l1_l0c_unified) {
  CoreMemories memories = current_chip().core;
  memories.l1 = l1_l0c_unified[0];
  memories.l0c = l1_l0c_unified[1];
  memories.unified = l1_l0c_unified[2];
  const auto tiling = search_tiling(
      {matmul_types(types), shape, whole, cores, single, base, order, split_k, memories});
  if (!tiling) return py::none();
  py::dict fields;
  for (const auto& [field, member] : kTilingFields) fields[field] = (*tiling).*member;
  return fields;
}

void bind_matmul(py::module_& module) {
  module.def("search_tiling", search);
  py::class_<Matmul>(module, "Matmul")
      .def(py::init([](Core& core, py::handle types) { return Matmul(core, matmul_types(types)); }))
      .def("init",
           [](Matmul& self, Core& core, py::handle fields) {
             Tiling tiling;
             for (const auto& [field, member] : kTilingFields) {
               tiling.*member = fields.attr(field).cast<Int>();
             }
             self.init(core, tiling);
           })
      .def("set_whole_shape", &Matmul::set_whole_shape)
      .def("set_single_shape", &Matmul::set_single_shape)
      .def("set_a", &Matmul::set_a)
      .def("set_b", &Matmul::set_b)
      .def("set_bias", &Matmul::set_bias)
      .def("set_quant_vector", &Matmul::set_quant_vector)
      .def("set_quant_scalar", &Matmul::set_quant_scalar)
      .def("iterate", &Matmul::iterate)
      .def("get_c",
           [](Matmul& self, Core& core, const Tensor& dst, Name atomic, bool sequential) {
             self.get_c(core, dst, atomic_named(atomic), sequential);
           })
      .def("iterate_all", [](Matmul& self, Core& core, const Tensor& dst,
                             Name atomic) { self.iterate_all(core, dst, atomic_named(atomic)); })
      .def("end", &Matmul::end);
}

}  // namespace

void bind_aicore(py::module_& parent) {
  py::module_ module = parent.def_submodule("aicore");
  bind_launch(module);
  npu::bind_kernel_arguments(module);
  py::class_<Core> core(module, "Core");
  core.def(py::init<std::shared_ptr<Launch>, int>());
  bind_memories(module, core);
  bind_synchronisation(core);
  bind_vector_unit(core);
  bind_matmul(module);
}

}  // namespace foothill::aicore
