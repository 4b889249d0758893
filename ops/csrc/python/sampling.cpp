// Bindings of the sampling and log-probability ops.
#include "python/module.h"

namespace vbp {
namespace {

Matrix logit_rows(Object object) {
  const Matrix logits = matrix("logits", object, {DType::f32}, {kAny, kAny});
  require(logits.cols > 0, "logits must have at least one column");
  return logits;
}

void apply_temperature(Object input, Object temperatures) {
  const Matrix logits = writable("logits", logit_rows(input));
  submit(TemperatureCall{logits, vector<const float>("temperatures", temperatures, logits.rows)});
}

void filter_logits(Object input, Object top_k, Object top_p, Object min_p) {
  const Matrix logits = writable("logits", logit_rows(input));
  submit(FilterLogitsCall{logits, optional_vector<const int32_t>("top_k", top_k, logits.rows),
                          optional_vector<const float>("top_p", top_p, logits.rows),
                          optional_vector<const float>("min_p", min_p, logits.rows)});
}

void sample(Object out, Object input, Object temperatures, Object seeds, Object positions) {
  const Matrix logits = logit_rows(input);
  submit(SampleCall{logits, vector<const float>("temperatures", temperatures, logits.rows),
                    vector<const int64_t>("seeds", seeds, logits.rows),
                    vector<const int64_t>("positions", positions, logits.rows),
                    vector<int64_t>("out", out, logits.rows)});
}

void token_logprobs(Object out, Object input, Object token_ids) {
  const Matrix logits = logit_rows(input);
  const Matrix ids = matrix("token_ids", token_ids, {DType::i64}, {logits.rows, kAny});
  submit(LogprobsCall{logits, ids, matrix("out", out, {DType::f32}, {ids.rows, ids.cols})}, [=] {
    for (int64_t row = 0; row < ids.rows; ++row) {
      require_indices("token_ids", std::span(ids.row<int64_t>(row), ids.cols), 0, logits.cols);
    }
  });
}

void token_ranks(Object out, Object input, Object token_ids) {
  const Matrix logits = logit_rows(input);
  const auto ids = vector<const int64_t>("token_ids", token_ids, logits.rows);
  submit(RanksCall{logits, ids, vector<int64_t>("out", out, logits.rows)},
         [=] { require_indices("token_ids", ids, 0, logits.cols); });
}

const Kernel kKernels[] = {{"apply_temperature", apply_temperature},
                           {"filter_logits", filter_logits},
                           {"sample", sample},
                           {"token_logprobs", token_logprobs},
                           {"token_ranks", token_ranks}};

}  // namespace

}  // namespace vbp
