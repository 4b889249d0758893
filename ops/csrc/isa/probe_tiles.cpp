// The build compiles this to learn whether the assembler knows AMX. It is never run.
#include "tiles.cpp"

int main() {}
