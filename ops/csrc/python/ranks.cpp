// Bindings of the all-reduce and all-gather over shared memory.
#include <algorithm>

#include "python/module.h"

namespace vbp {
namespace {

template <bool Gathers>
void join_ranks(Object out, Object x, Object terms, Object turns, int64_t rank, float timeout) {
  const Matrix own = matrix("x", x, kFloats, {kAny, kAny});
  const Tensor all_terms("terms", terms, {DType::f32}, {kAny, 2, kAny});
  const int64_t ranks = all_terms.sizes[0], capacity = all_terms.sizes[2];
  require(all_terms.dense_from(0), "terms must be contiguous");
  require(rank >= 0 && rank < ranks, "rank must be one of the ", ranks, ", not ", rank);
  require(own.cols > 0 && own.cols <= capacity, "a row of x must have from 1 to the ", capacity,
          " elements of a term, not ", own.cols);
  const Exchange exchange{reinterpret_cast<float*>(all_terms.data),
                          writable("turns", matrix("turns", turns, {DType::i32}, {ranks, 16})),
                          capacity, rank};
  const Matrix all = matrix("out", out, kFloats, {own.rows, own.cols * (Gathers ? ranks : 1)});

  std::vector<Call> calls;
  for (int64_t first = 0, most = capacity / own.cols; first < own.rows; first += most) {
    const int64_t count = std::min(most, own.rows - first);
    calls.push_back(PostTermCall{own.slice(first, count), exchange});
    calls.push_back(AwaitRanksCall{exchange, timeout});
    calls.push_back(JoinTermsCall{exchange, own.cols, {all.slice(first, count)}});
  }
  submit(calls);
}

const Kernel kKernels[] = {{"sum_ranks", join_ranks<false>}, {"gather_ranks", join_ranks<true>}};

}  // namespace

}  // namespace vbp
