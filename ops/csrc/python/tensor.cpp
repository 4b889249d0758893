// Reads torch tensors through DLPack, and checks them.
#include "python/tensor.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <string>

namespace nb = nanobind;

namespace vbp {
namespace {

using DlTensor = nb::dlpack::dltensor;

// DLPack 1.x's C exchange interface, which nanobind lacks. It describes a tensor without a call
// into Python, and without tying the build to one torch version.
struct DlExchange {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject*, DlTensor*);
};

using Code = nb::dlpack::dtype_code;
constexpr struct {
  const char* name;
  Code code;
} kTypes[] = {{"float32", Code::Float}, {"bfloat16", Code::Bfloat}, {"float16", Code::Float},
              {"int8", Code::Int},      {"int32", Code::Int},       {"int64", Code::Int}};

DlTensor describe(const char* name, nb::handle object) {
  static const nb::handle tensor_type =
      nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  static const auto* exchange = static_cast<const DlExchange*>(PyCapsule_GetPointer(
      tensor_type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  require(exchange && exchange->major == 1, "this torch has no DLPack 1.x exchange interface");

  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) {
    throw nb::type_error((std::string(name) + " must be a torch.Tensor").c_str());
  }
  DlTensor tensor;
  const bool described = exchange->describe(object.ptr(), &tensor) == 0;
  if (!described) PyErr_Clear();
  require(described && tensor.device.device_type == nb::device::cpu::value, name,
          " must be a dense tensor on the CPU");
  return tensor;
}

struct ShapeText {
  const int64_t* sizes;
  size_t count;
  friend std::ostream& operator<<(std::ostream& out, const ShapeText& shape) {
    out << '[';
    for (size_t i = 0; i < shape.count; ++i) {
      out << (i ? ", " : "") << (shape.sizes[i] == kAny ? "any" : std::to_string(shape.sizes[i]));
    }
    return out << ']';
  }
};

struct DTypesText {
  DTypes dtypes;
  friend std::ostream& operator<<(std::ostream& out, const DTypesText& text) {
    for (const DType& dtype : text.dtypes) {
      out << (&dtype == text.dtypes.begin() ? "" : " or ") << kTypes[static_cast<int>(dtype)].name;
    }
    return out;
  }
};

}  // namespace

Tensor::Tensor(const char* name, nb::handle object, DTypes dtypes, Shape shape) {
  const DlTensor tensor = describe(name, object);

  const DType* match = std::ranges::find_if(dtypes, [&](DType allowed) {
    return kTypes[static_cast<int>(allowed)].code == Code(tensor.dtype.code) &&
           8 * size_of(allowed) == tensor.dtype.bits;
  });
  require(match != dtypes.end(), name, " must have dtype ", DTypesText{dtypes});
  dtype = *match;

  dimensions = tensor.ndim;
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
  require(std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + dimensions, fits),
          name, " must have shape ", ShapeText{shape.begin(), shape.size()}, ", not ",
          ShapeText{tensor.shape, static_cast<size_t>(dimensions)});
  std::copy_n(tensor.shape, dimensions, sizes);
  std::copy_n(tensor.strides, dimensions, strides);

  data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const bool empty = std::count(sizes, sizes + dimensions, 0) > 0;
  require(empty || data, name, " has no memory");
  require(empty || dense_from(dimensions - 1), name,
          " must have stride 1 in its last dimension; call .contiguous()");
  require(reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0, name,
          " is not aligned to its dtype; call .clone()");
}

Matrix Tensor::matrix() const {
  if (dimensions == 1) return {data, dtype, 1, sizes[0], sizes[0]};
  return {data, dtype, sizes[0], sizes[1], strides[0]};
}

Heads Tensor::heads() const {
  return {{data, dtype, sizes[0], sizes[1] * sizes[2], strides[0]}, sizes[1], sizes[2], strides[1]};
}

bool Tensor::dense_from(int first) const {
  int64_t expected = 1;
  for (int i = dimensions - 1; i >= first; expected *= sizes[i--]) {
    if (sizes[i] > 1 && strides[i] != expected) return false;
  }
  return true;
}

Matrix matrix(const char* name, nb::handle object, DTypes dtypes, Shape shape) {
  return Tensor(name, object, dtypes, shape).matrix();
}

Matrix optional_matrix(const char* name, nb::handle object, DTypes dtypes, Shape shape) {
  return object.is_none() ? Matrix{} : matrix(name, object, dtypes, shape);
}

Heads heads(const char* name, nb::handle object, int64_t rows, int64_t count, int64_t size) {
  if (describe(name, object).ndim == 3) {
    return Tensor(name, object, kFloats, {rows, count, size}).heads();
  }
  const Matrix flat = matrix(name, object, kFloats, {rows, count == kAny ? kAny : count * size});
  require(flat.cols % size == 0, name, "'s width must be a multiple of the head size ", size);
  return {flat, flat.cols / size, size, size};
}

int64_t length(const char* name, nb::handle object) {
  const DlTensor tensor = describe(name, object);
  return tensor.ndim > 0 ? tensor.shape[0] : 0;
}

nb::object new_tensor(DType dtype, int64_t rows, int64_t cols) {
  const nb::object torch = nb::module_::import_("torch");
  const nb::object type = torch.attr(kTypes[static_cast<int>(dtype)].name);
  return torch.attr("empty")(rows, cols, nb::arg("dtype") = type);
}

Matrix writable(const char* name, const Matrix& matrix) {
  require(matrix.rows <= 1 || matrix.stride >= matrix.cols, name,
          " is written to, so its rows must not overlap; call .contiguous()");
  return matrix;
}

}  // namespace vbp
