// Measures what the machine can do at best: bytes read, and multiply-adds, in a second.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include VBP_ISA_HEADER

using namespace vbp::VBP_ISA;

// Keeps the compiler from knowing, or skipping, what is computed.
template <class Vector>
void hide(Vector& v) {
#ifdef __x86_64__
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

constexpr int64_t kBytes = 512 << 20, kRounds = 10'000'000, kSums = 8;

// It asks the L2 cache for each stream's lines `Ahead` bytes early, unless that is 0.
template <int Streams, int Ahead>
double read(const int8_t* memory, int64_t bytes) {
  const int64_t length = bytes / Streams / 64 * 64 - 64 * 17;  // not a power of two apart
  for (int64_t i = 0; i < length; i += 64) {
    VBP_UNROLL for (int s = 0; s < Streams; ++s) {
      if (Ahead) __builtin_prefetch(memory + s * length + i + Ahead, 0, 2);
      auto line = load_weights(memory + s * length + i);
      hide(line);
    }
  }
  return length * Streams;
}

double int8_products(const int8_t* memory, int64_t) {
  Ints sums[kSums] = {};
  const DotInput input[kDepthStep] = {};
  auto inputs = broadcast_inputs(input);
  const auto weights = load_weights(memory);
  for (int64_t i = 0; i < kRounds; ++i) {
    VBP_UNROLL for (Ints& sum : sums) {
      hide(inputs);
      hide(sum = dot(sum, inputs, weights));
    }
  }
  return kRounds * kSums * kLanes * kDepthStep;
}

double float_products(const int8_t*, int64_t) {
  Floats sums[12] = {}, factor{};
  hide(factor);
  for (int64_t i = 0; i < kRounds; ++i) {
    VBP_UNROLL for (Floats& sum : sums) hide(sum = multiply_add(factor, factor, sum));
  }
  return kRounds * std::size(sums) * kLanes;
}

// Where the set has no instruction for them, they are float32's.
template <class OwnTiles>
double bfloat16_products(const int8_t* memory, int64_t bytes) {
  if constexpr (OwnTiles::kMultipliesBFloat16) {
    Floats sums[12] = {}, pairs{};
    hide(pairs);
    for (int64_t i = 0; i < kRounds; ++i) {
      VBP_UNROLL for (Floats& sum : sums) hide(sum = OwnTiles::dot_pairs(pairs, pairs, sum));
    }
    return kRounds * std::size(sums) * 2 * kLanes;
  }
  return float_products(memory, bytes);
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  auto* memory = static_cast<int8_t*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);

  const auto rate = [&](auto work, int repeats) {
    const int64_t share = kBytes / threads;
    std::vector<double> done(threads);
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> team;
      for (int t = 0; t < threads; ++t) {
        team.emplace_back([&, t] {
          for (int i = 0; i < repeats; ++i) done[t] += work(memory + t * share, share);
        });
      }
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    return done[0] * threads / seconds.count();
  };
  std::printf(R"({"bytes": %g, "int8": %g, "float": %g, "bfloat16": %g})" "\n",
              std::max({rate(read<4, 0>, 2), rate(read<4, 1024>, 2), rate(read<8, 1024>, 2)}),
              rate(int8_products, 2), rate(float_products, 1), rate(bfloat16_products<Tiles>, 1));
}
