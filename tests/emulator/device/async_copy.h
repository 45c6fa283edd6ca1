// cp.async. A copy poisons its target at once, and lands only at the wait that covers it: the two worst cases.
#pragma once

namespace emulator {

// For the start of a block.
void forget_copies();

} // namespace emulator
