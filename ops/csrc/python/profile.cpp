// Estimates the bytes moved and the multiplications made by each kind of call.
#include "python/profile.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <typeinfo>

namespace vbp {
namespace {

int64_t bytes_of(const Matrix& m) { return m.rows * m.cols * size_of(m.dtype); }
int64_t products_of(const LinearOutput& out, int64_t inputs) {
  return out.values.rows * out.values.cols * inputs;
}

Cost cost(const auto&) { return {}; }

Cost cost(const LinearCall& call) {
  const char* type = call.weight.dtype == DType::bf16 ? "bfloat16" : "float";
  return {bytes_of(call.weight), products_of(call.out, call.x.cols), type};
}

Cost cost(const WeightOnlyCall& call) {
  return {bytes_of(call.weight) + bytes_of(call.scales), products_of(call.out, call.x.cols)};
}

Cost cost(const Fp8LinearCall& call) {
  return {call.out.values.cols * call.x.cols + bytes_of(call.scales),
          products_of(call.out, call.x.cols)};
}

Cost cost(const Int8LinearCall& call) {
  const int64_t row = call.x.cols + sizeof(float);
  return {call.out.values.cols * row, products_of(call.out, call.x.cols), "int8"};
}

Cost cost(const Int4LinearCall& call) {
  const int64_t inputs = call.product.x.cols;
  const int64_t row = inputs * kInt4BlockBytes / (kInt4Group * kInt4PanelWidth) + sizeof(float);
  return {call.product.out.values.cols * row, products_of(call.product.out, inputs), "int8"};
}

Cost cost(const GroupScaledCall& call) {
  const GroupedLayout& layout = call.layout;
  return {layout.outputs * layout.blocks * layout.block_bytes() / kGroupedPanel,
          products_of(call.out, layout.inputs), "int8"};
}

// Assumes that each query sees all its sequence's keys, as it does in decoding.
Cost cost(const AttentionCall& call) {
  const KvCache& cache = call.cache;
  const int64_t key_bytes = cache.heads * cache.head_size * size_of(cache.dtype);
  Cost all;
  for (size_t i = 0; i < call.seq_lens.size(); ++i) {
    const int64_t length = call.seq_lens[i];
    const int64_t keys = call.window ? std::min(call.window, length) : length;
    const int64_t queries = call.query_starts[i + 1] - call.query_starts[i];
    all.bytes += keys * key_bytes * (call.latent_size ? 1 : 2);
    all.products += keys * queries * (call.query.cols + call.out.cols);
  }
  return all;
}

// States are read and written. A token decays, writes and reads each element, and the delta rule
// reads it once more.
Cost cost(const ScanCall& call) {
  const int64_t state = std::ssize(call.decay_rates) * call.key.size * call.value_size();
  return {2 * std::ssize(call.sequences.slots) * state * size_of(DType::f32),
          call.out.rows * state * (call.write_gates ? 4 : 3)};
}

// Layers share working memory, so the number of chosen experts is that of the last one to use it.
template <class Inner>
Cost cost(const PerExpert<Inner>& call) {
  Cost all = cost(call.all);
  all.bytes *= *call.grouping.count;
  return all;
}

}  // namespace

std::string kind_of(const Call& call) {
  const char* mangled = std::visit([](const auto& each) { return typeid(each).name(); }, call);
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  return name.get();
}

Cost cost_of(const Call& call) {
  return std::visit([](const auto& each) { return cost(each); }, call);
}

}  // namespace vbp
