// Detects which instruction sets this CPU supports.
#include "runtime/isa.h"

#include <algorithm>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#ifndef HWCAP2_I8MM  // in an older C library
#define HWCAP2_I8MM (1 << 13)
#endif
#endif

#ifndef VBP_LEFT_OUT
#define VBP_LEFT_OUT
#endif

// The address of a weak symbol is null if the build has left its instruction set out.
#define VBP_DECLARE(name)                                         \
  namespace vbp::name {                                           \
  [[gnu::weak, gnu::visibility("hidden")]] extern const Isa kIsa; \
  }

VBP_DECLARE(portable)
VBP_DECLARE(avx2)
VBP_DECLARE(avx_vnni)
VBP_DECLARE(avx512_vnni)
VBP_DECLARE(avx512_bf16)
VBP_DECLARE(neon)
VBP_DECLARE(neon_i8mm)
VBP_DECLARE(emulated_avx_vnni)
VBP_DECLARE(emulated_avx512_vnni)
VBP_DECLARE(emulated_avx512_bf16)
VBP_DECLARE(emulated_neon)

namespace vbp {

[[gnu::weak, gnu::visibility("hidden")]] TileKernel multiply_on_amx, multiply_on_modelled_amx;

namespace {

#ifdef __x86_64__
// Detects AMX, and asks Linux for permission to use it. Kernels before 5.16 refuse.
bool may_use_amx() {
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Builds the AMX set: the avx512-vnni entry of `isas`, whose panels it reads, plus a tile kernel.
template <TileKernel* Kernel>
const Isa* with_tiles(const std::vector<const Isa*>& isas) {
  const auto base = std::ranges::find_if(
      isas, [](const Isa* isa) { return isa && isa->name == std::string_view("avx512-vnni"); });
  TileKernel* const kernel = Kernel;
  if (base == isas.end() || !kernel) return nullptr;
  static const Isa kIsa = [&](Isa isa) {
    return isa.name = "amx", isa.tiles = kernel, isa;
  }(**base);
  return &kIsa;
}
#endif

}  // namespace

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C. Older compilers cannot test for F16C or AVX-VNNI by name.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(&avx512_vnni::kIsa);
    // Intel's vdpbf16ps is said to be no faster than the two multiply-adds that it replaces.
    const auto place = __builtin_cpu_is("amd") ? isas.begin() : isas.end();
    if (features & bit_AVX512BF16) isas.insert(place, &avx512_bf16::kIsa);
    if (may_use_amx()) isas.insert(isas.begin(), with_tiles<multiply_on_amx>(isas));
  }
  if (has_avx2 && features & bit_AVXVNNI) isas.push_back(&avx_vnni::kIsa);
  if (has_avx2) isas.push_back(&avx2::kIsa);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) isas.push_back(&neon_i8mm::kIsa);
    isas.push_back(&neon::kIsa);
  }
#endif
  isas.push_back(&portable::kIsa);
#ifdef __x86_64__
  // Emulated sets go last, so each is used only when named, and only if the CPU lacks the real one.
  if (has_avx2) {
    isas.insert(isas.end(), {&emulated_avx512_vnni::kIsa, &emulated_avx512_bf16::kIsa,
                             &emulated_avx_vnni::kIsa});
  }
  isas.insert(isas.end(), {with_tiles<multiply_on_modelled_amx>(isas), &emulated_neon::kIsa});
#endif
  std::erase(isas, nullptr);
  return isas;
}

const Isa& find_isa(std::string_view name) {
  for (const Isa* isa : supported_isas()) {
    if (isa->name == name) return *isa;
  }
  const std::vector<std::string_view> left_out = {VBP_LEFT_OUT};
  throw std::invalid_argument(
      std::ranges::count(left_out, name) == 0
          ? "there are no such kernels for this CPU"
          : "this build left those kernels out, because its compiler or assembler was too old "
            "for them");
}

}  // namespace vbp
