#include "isa.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace vbp {

namespace portable {
extern const Isa kIsa;
}
namespace avx2 {
extern const Isa kIsa;
}
namespace neon {
extern const Isa kIsa;
}

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas;
#ifdef VBP_HAS_AVX2
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(&avx2::kIsa);
#endif
#ifdef __aarch64__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back(&neon::kIsa);
#elif defined(VBP_HAS_NEON)
  isas.push_back(&neon::kIsa);
#endif
  isas.push_back(&portable::kIsa);
  return isas;
}

}  // namespace vbp
