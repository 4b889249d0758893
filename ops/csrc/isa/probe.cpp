// Uses each primitive of an instruction set, whose header the command line includes. CMake builds
// this, and never runs it, to learn whether the toolchain knows the set's instructions.

namespace vbp::VBP_ISA {

[[gnu::used]] unsigned probe(Floats& floats, Ints& sums, const Float16* half, const BFloat16* brain,
                             const DotInput* inputs, const int8_t* weights) {
  floats = multiply_add(widen(half), widen(brain), floats);
  sums = dot(sums, broadcast_inputs(inputs), load_weights(weights));
  return Tiles::inexact_steps<8>(inputs);
}

template <class OwnTiles>
void probe_tiles(Floats& floats, Ints (&sums)[2][1], const DotInput* inputs,
                 const int8_t* weights) {
  if constexpr (OwnTiles::kMultipliesBFloat16) {
    floats = OwnTiles::dot_pairs(floats, OwnTiles::round_pairs(floats, floats), floats);
  }
  OwnTiles::template add_two_steps<8>(
      sums, [&](int, int) { return inputs; }, [&](int, int) { return load_weights(weights); });
}
template void probe_tiles<Tiles>(Floats&, Ints (&)[2][1], const DotInput*, const int8_t*);

}  // namespace vbp::VBP_ISA

int main() {}
